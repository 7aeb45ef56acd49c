"""Dynamic batching of concurrent single-row requests. Scoring 16 rows takes little longer than scoring one."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from pipeline.data.schema import Column
from pipeline.serving.loaded_model import LoadedModel
from pipeline.serving.request_parsing import MAX_EXACT_FLOAT_INTEGER, parse_json_rows

type Record = dict[str, Any]


def extract_batchable_record(document: Any, model: LoadedModel) -> Record | None:
    """Return the only row of the JSON `document`, or None if it has more, or if other rows could change its values."""
    if not isinstance(document, dict) or len(document.keys() - {"params"}) != 1:
        return None
    match document:
        case {"dataframe_records": [dict(record)]} | {"instances": [dict(record)]} | {"inputs": [dict(record)]}:
            pass
        case {"dataframe_split": {"columns": [*names], "data": [[*cells]]}}:
            record = {name: cell for name, cell in zip(names, cells, strict=False) if isinstance(name, str)}
            if not len(record) == len(names) == len(cells):
                return None
        case _:
            return None
    columns = model.columns
    return record if all(c.name in record and _is_independent(record[c.name], c) for c in columns) else None


def _is_independent(cell: Any, column: Column) -> bool:
    """Return whether `cell` has the same value in `column` beside any other such cells, unless parsing them fails."""
    if cell is None:
        return True
    if column.role == "date":
        return type(cell) is str
    is_number = type(cell) in (int, float) and abs(cell) <= MAX_EXACT_FLOAT_INTEGER  # pandas merges True with 1.
    if column.role != "number":
        return is_number or type(cell) is str
    # The scale of percentages and a decimal comma are inferred from all cells, and `apart` applies only beside text.
    notation = column.notation
    if notation and notation.unit == "%":
        return False
    is_text_allowed = column.decimal != "," and not (notation and notation.apart)
    return is_number or (is_text_allowed and type(cell) is str and "%" not in cell)


@dataclass
class _Batch:
    model: LoadedModel
    level: float
    records: list[Record] = field(default_factory=list)
    futures: list[asyncio.Future[Record | Exception]] = field(default_factory=list)


class RowBatcher:
    """Scores one batch at a time in a thread. Rows that arrive meanwhile form the next, so none waits for a timer."""

    def __init__(self) -> None:
        self._pending: dict[Hashable, _Batch] = {}
        self._task: asyncio.Task[None] | None = None

    async def predict_record(self, model: LoadedModel, record: Record, level: float) -> Record:
        """Return the output row for `record`, or raise the error that scoring it alone raises."""
        batch = self._pending.setdefault((id(model), level, frozenset(record)), _Batch(model, level))
        batch.records.append(record)
        batch.futures.append(future := asyncio.get_running_loop().create_future())
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._score_pending_batches())
        if isinstance(result := await future, Exception):
            raise result
        return result

    async def _score_pending_batches(self) -> None:
        while self._pending:
            batch = self._pending.pop(next(iter(self._pending)))
            results = await asyncio.to_thread(predict_records, batch.model, batch.records, batch.level)
            for future, result in zip(batch.futures, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)


def predict_records(model: LoadedModel, records: list[Record], level: float) -> list[Record | Exception]:
    """Return the output row or the error of each of `records`. A batch that fails is bisected."""
    try:
        return model.predict(parse_json_rows({"dataframe_records": records}, model.columns), level).to_dict("records")
    except Exception as error:
        if len(records) == 1:
            return [error]
    middle = len(records) // 2
    return predict_records(model, records[:middle], level) + predict_records(model, records[middle:], level)

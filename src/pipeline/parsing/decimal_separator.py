"""Inference of the decimal separator for numbers such as 1,234 and 1.234, which are valid under both."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd

from pipeline.parsing.numbers import OPPOSITE_SEPARATOR, DecimalSeparator, infer_decimal_separator, is_missing
from pipeline.parsing.strings import to_strings
from pipeline.parsing.units import is_known_unit, parse_quantity

_SAMPLE_SIZE = 200
_MIN_NUMERIC_FRACTION = 0.9
_UNAMBIGUOUS_DECIMAL = re.compile(r"-?[0-9]+\.([0-9]{1,2}|[0-9]{4,})")
_DEFAULT_SEPARATORS: dict[str | None, DecimalSeparator] = {",": ".", ";": ","}  # by delimiter


@dataclass
class SeparatorEvidence:
    """What the cells of one column show about its decimal separator."""

    # Counts of the cells that are valid under only this decimal separator.
    proofs: Counter[DecimalSeparator] = field(default_factory=Counter)
    # Counts of the cells that are valid under both, by the separator that they contain.
    ambiguous: Counter[DecimalSeparator] = field(default_factory=Counter)
    has_grouping: bool = False  # A proof also has a thousands separator.

    @property
    def proven(self) -> DecimalSeparator | None:
        """The separator that all proofs agree on, unless it would turn more cells into thousands than prove it."""
        if len(self.proofs) != 1:
            return None
        [(separator, count)] = self.proofs.items()
        return separator if self.has_grouping or count >= self.ambiguous[OPPOSITE_SEPARATOR[separator]] else None


def collect_evidence(cells: pd.Series) -> SeparatorEvidence:
    """Count the proofs and the ambiguous numbers among the first `cells` that contain a separator."""
    evidence = SeparatorEvidence()
    if cells.dtype.kind != "O":
        return evidence
    texts = _sample_cells_with_separator(cells)
    if not texts and len(cells) > _SAMPLE_SIZE:
        strings = to_strings(cells).str
        texts = _sample_cells_with_separator(
            cells[strings.contains(".", regex=False) | strings.contains(",", regex=False)]
        )
    for text in texts:
        if _UNAMBIGUOUS_DECIMAL.fullmatch(text):  # Most cells: skip the general parser.
            evidence.proofs["."] += 1
        elif separator := infer_decimal_separator([text]):
            evidence.proofs[separator] += 1
            evidence.has_grouping |= OPPOSITE_SEPARATOR[separator] in text.strip(".")
        elif (quantity := parse_quantity(text)) and len(set(quantity.values_by_decimal_separator.values())) == 2:
            evidence.ambiguous["," if "," in text else "."] += 1
    return evidence


def infer_file_separator(cells: pd.Series) -> DecimalSeparator | None:
    """Return the decimal separator that the column `cells` shows for the rest of its file, if it is numeric."""
    sample = cells.head(_SAMPLE_SIZE).dropna()
    if not (separator := collect_evidence(sample).proven):
        return None
    texts = [str(cell) for cell in sample.tolist() if not is_missing(cell)]
    quantities = filter(None, map(parse_quantity, texts))
    numeric_count = sum(not quantity.unit or is_known_unit(quantity.unit) for quantity in quantities)
    # A comma in a minority of cells may delimit a list of codes, as in 1, 2 and "1,2".
    is_list = separator == "," and 2 * sum("," in text for text in texts) <= len(texts)
    return separator if numeric_count >= _MIN_NUMERIC_FRACTION * len(texts) and not is_list else None


def choose_separator(
    evidence: SeparatorEvidence,
    get_file_separators: Callable[[], set[DecimalSeparator]],
    delimiter: str | None,
    training_separator: DecimalSeparator | None = None,
    has_thousands: bool | None = None,
) -> DecimalSeparator | None:
    """Return a column's decimal separator, or None if its ambiguous numbers must be rejected.

    `get_file_separators` returns the separators of the file's numeric columns. `has_thousands` is whether the column's
    ambiguous numbers are thousands at the scale of training.
    """
    observed = next(iter(evidence.ambiguous)) if len(evidence.ambiguous) == 1 else None
    by_scale = None
    if observed is not None and has_thousands is not None:
        by_scale = OPPOSITE_SEPARATOR[observed] if has_thousands else observed
    if proven := evidence.proven:
        return proven if proven == training_separator or evidence.has_grouping else by_scale or proven
    expected: DecimalSeparator | None = training_separator or ("." if delimiter == "," else None)
    if expected and not evidence.ambiguous:
        return expected
    file_separators = get_file_separators()
    separators = {*file_separators, *evidence.proofs}
    if not expected:
        if len(separators) == 1 and file_separators:
            return next(iter(separators))
        return None if separators or delimiter or evidence.ambiguous[","] else "."
    separators = separators or {_DEFAULT_SEPARATORS.get(delimiter, expected)}
    if separators == {expected}:
        return expected
    # The file contradicts `expected`. No number becomes a thousand times larger on the evidence of other columns.
    if by_scale:
        return by_scale
    if observed == expected:
        is_supported = expected in separators or (training_separator and not (delimiter == ";" and file_separators))
        return observed if is_supported else None
    return observed if separators == {observed} and (file_separators or delimiter == ",") else None


def _sample_cells_with_separator(cells: pd.Series) -> list[str]:
    texts = cells.array[:_SAMPLE_SIZE].tolist()
    return [text for text in texts if isinstance(text, str) and ("." in text or "," in text)]

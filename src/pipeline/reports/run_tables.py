"""The terminal output of `pipeline runs` and `pipeline compare`."""

from collections.abc import Sequence

from pipeline.evaluation.run_history import HistoryEntry
from pipeline.utils.formatting import format_number, format_table
lazy from pipeline.evaluation.run_comparison import Comparison

UNSET = "(unset)"
_MAX_VALUE_LENGTH = 120


def format_history(entries: Sequence[HistoryEntry]) -> str:
    """Return a table of `entries` for each registered model among them."""
    tables = {}
    for name in dict.fromkeys(entry.name for entry in entries):
        rows = [_format_history_row(entry) for entry in entries if entry.name == name]
        tables[name] = format_table(
            [("run", "label", "time (UTC)", "best", "metric", "cv", "test", "decision", "changes"), *rows]
        )
    if len(tables) > 1:
        return "\n\n".join(f"{name}\n{table}" for name, table in tables.items())
    return next(iter(tables.values()), "There are no training runs.")


def _format_history_row(entry: HistoryEntry) -> tuple[str, ...]:
    changes = [f"{name}: {' → '.join(map(_format_value, values))}" for name, values in entry.changes.items()]
    return (
        entry.run_id,
        entry.label or "",
        entry.time_text,
        entry.best_family or "",
        entry.metric,
        format_number(entry.cv),
        format_number(entry.test),
        entry.decision,
        "; ".join([*(["the data"] if entry.data_changed else []), *changes]),
    )


def _format_value(value: str | None) -> str:
    """Return a setting's `value` on one line. The middle of a long one is omitted, since a path differs at its end."""
    text, half = " ".join((UNSET if value is None else value).split()), _MAX_VALUE_LENGTH // 2
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:half]}…{text[-half:]}"


def format_comparison(comparison: Comparison) -> str:
    runs, label = comparison.runs, comparison.metric_label
    titles = [run.title for run in runs]
    overview = [
        (run.title, run.run_id, run.name, run.time_text, run.best_family or "", run.test_rows or 0, run.decision)
        for run in runs
    ]
    settings = [(name, *map(_format_value, values)) for name, values in comparison.settings.items()]
    sections = [
        format_table([("", "ID", "name", "time (UTC)", "best", "test rows", "decision"), *overview]),
        format_table([("setting", *titles), *settings]) if settings else "The settings are the same.",
    ]
    for heading, scores in comparison.score_tables.items():
        families = dict.fromkeys(family for run_scores in scores for family in run_scores)
        rows = [(family, *(format_number(run_scores.get(family)) for run_scores in scores)) for family in families]
        sections.append(format_table([(heading, *titles), *rows]))
    if comparison.differences:
        reference = comparison.get_run(comparison.differences[0].reference_run_id)
        header = (
            f"{label} minus that of {reference.title}",
            "family",
            "difference",
            f"{comparison.confidence:.0%} interval",
            "",
        )
        differences = [
            (
                comparison.get_run(each.run_id).title,
                each.family,
                format_number(each.difference, 3),
                f"{format_number(each.low, 3)} to {format_number(each.high, 3)}",
                each.verdict,
            )
            for each in comparison.differences
        ]
        sections.append(format_table([header, *differences]))
    sections.append("\n".join([*(f"warning: {warning}" for warning in comparison.warnings), comparison.conclusion]))
    return "\n\n".join(sections)

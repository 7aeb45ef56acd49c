"""The structural requirements of a run that a champion must meet to compete: monotone constraints and the exposure."""

from pipeline.errors import format_list
from pipeline.model.features import Features
from pipeline.parsing.strings import normalize_name


def describe_unmet_requirements(champion: Features, required: Features) -> str:
    """Return a predicate such as "is not constrained to be increasing in 'age'", or "" if `champion` complies.

    Only a constraint that held in training counts: no sample of rows can show that one holds at every input.
    """
    used_columns = {normalize_name(column.name) for column in champion.columns}
    directions = {normalize_name(name): direction for name, direction in champion.monotone.items()}
    unmet = [
        f"{direction} in {name!r}"
        for name, direction in required.monotone.items()
        if normalize_name(name) in used_columns and directions.get(normalize_name(name)) != direction
    ]
    if required.exposure and normalize_name(required.exposure) != normalize_name(champion.exposure or ""):
        unmet.append(f"proportional to {required.exposure!r}")
    return f"is not constrained to be {format_list(unmet)}" if unmet else ""

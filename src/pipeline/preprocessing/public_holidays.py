"""The public holidays of a region, as the dates that a model stores."""

import numpy as np
lazy import holidays  # Slow to import, and only the `holidays` setting needs it.

from pipeline.data.schema import to_epoch_days
from pipeline.data.training_set import TrainingSet
from pipeline.errors import InputError

_YEARS_AHEAD = 10


def list_holidays(region: str, training_set: TrainingSet) -> np.ndarray:
    """Return the holidays of `region`, such as "US-CA", as days since 1970, until a decade after the latest date."""
    dates = [training_set.values[column.name] for column in training_set.features if column.role == "date"]
    if not dates:
        raise InputError("`holidays` requires a date column among the features, and the table has none.")
    years = np.concatenate(dates).astype("datetime64[Y]")
    first, last = (int(str(reduce.reduce(years))) for reduce in (np.fmin, np.fmax))
    country, _, subdivision = region.upper().partition("-")
    try:
        calendar = holidays.country_holidays(country, subdivision or None, range(first - 1, last + _YEARS_AHEAD + 1))
    except NotImplementedError as error:
        raise InputError(
            f'`holidays` must be a country code such as "DE", or one with a subdivision such as "US-CA": {error}.'
        ) from None
    return to_epoch_days(np.array(sorted(calendar), "datetime64[D]"))

"""Detection of latitude and longitude columns."""

from pipeline.data.type_inference import split_words
from pipeline.model.features import Features


def find_coordinate_pairs(features: Features) -> list[tuple[str, str]]:
    """Return the (latitude, longitude) name pairs among the free `features`, detected by name and value range."""

    def find_names(words: set[str], limit: float) -> list[str]:
        return [
            name
            for name, minimum, maximum in zip(features.names, features.lowest, features.highest, strict=True)
            if words.intersection(split_words(name))
            and any(column.name == name for column in features.columns)
            and name not in features.monotone
            and max(-minimum, maximum) <= limit
        ]

    latitudes, longitudes = find_names({"lat", "latitude"}, 90), find_names({"lon", "lng", "long", "longitude"}, 360)
    return list(zip(latitudes, longitudes, strict=False))

"""The choices and the constrained types that settings are declared with."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from pipeline.config.presets import BASELINES
from pipeline.utils.uris import redact_uri

Role = Literal["number", "category", "date", "text", "unused"]
FamilyName = Literal["sklearn", "torch", "blend"]
if TYPE_CHECKING:
    Baseline = str
else:
    Baseline = Literal[BASELINES]
MetricName = Literal["rmse", "mae", "mape", "rmsle", "poisson", "tweedie", "quantile"]
Direction = Literal["increasing", "decreasing"]
Filter = Literal["lof", "iqr"]
Transform = Literal["none", "log", "log1p", "box-cox", "yeo-johnson"]
Optimizer = Literal["sgd", "adam", "adamw", "muon"]
TrialLoss = Literal["mse", "l1", "huber"]
Activation = Literal["relu", "silu", "gelu"]
Decay = Literal["constant", "linear"]
Scaling = Literal["robust", "standard", "none"]
IfExists = Literal["fail", "replace", "append"]

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Strings = Annotated[tuple[str, ...], OneOrMore]
Uri = Annotated[str, Field(min_length=1), AfterValidator(redact_uri)]  # Settings never hold a password.
NotEmpty = Field(min_length=1)
OneOrRange = Field(min_length=1, max_length=2)

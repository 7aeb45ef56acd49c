import re

import pytest

from pipeline.config import settings as config
from pipeline.config.loading import load_settings
from pipeline.config.model_settings import SearchSettings
from pipeline.errors import InputError
from pipeline.utils.environment import redact_secrets
from processes import ROOT


def test_flags_override_assignments_which_override_the_file(tmp_path):
    (tmp_path / "job.toml").write_text('source = "a.csv"\nseed = 1\nfolds = 3\n[search]\ntrials = 2\nepochs = 5')
    settings = load_settings(tmp_path / "job.toml", ["seed=2", "search.trials=9", "missing=-200"], seed=3, name=None)
    modeling = settings.modeling
    assert (modeling.seed, modeling.folds, modeling.search.trials, modeling.search.epochs) == (3, 3, 9, 5)
    assert settings.reading.missing == ("-200",)
    assert settings.input.source == str(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("test_siz=0.1", "Unknown setting 'test_siz'. Did you mean 'test_size'?"),
        ("search.trails=3", "Unknown setting 'search.trails'. Did you mean 'trials'?"),
        ("xyzzy=1", "Unknown setting 'xyzzy'. Known: "),
        ("test_size=2", "'test_size' cannot be 2"),
        ("outliers=lofs", "'lof' or 'iqr'"),
        ("name=../up", "'name' cannot be"),
        ("monitor.cron=x", "[monitor] is incomplete: it requires a `source`"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_invalid_setting_error_names_the_setting(assignment, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_settings(None, [assignment], source="uci:1")


def test_every_setting_has_description_and_is_documented():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    for section in (
        config.Settings,
        SearchSettings,
        config.GateSettings,
        config.SyntheticSettings,
        config.ScoringSettings,
        config.MonitoringSettings,
    ):
        fields = section.get_flat_fields() if section is config.Settings else section.model_fields
        for name, field in fields.items():
            is_table = name in {"search", "estimators", "gate", "synthetic", "score", "monitor"}
            assert is_table or (field.description and f"`{name}`" in manual), name


@pytest.mark.parametrize(
    "uri", ["postgresql://me:s3cr@t@db/x", "http://me:s3cr%40t@db", "mysql://db/x?a=1&password=s3cr"]
)
def test_redact_secrets_masks_uri_password(uri):
    redacted = redact_secrets(f"failed at {uri} today")
    assert "s3cr" not in redacted and "db" in redacted and redacted.endswith(" today")


def test_single_target_is_stored_equally_as_name_and_as_list():
    assert config.Settings(source="t.csv", target=["y"]) == config.Settings(source="t.csv", target="y")

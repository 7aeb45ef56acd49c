import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factories import load_table, make_linear_frame, train_saved_model
from pipeline.config.settings import ReadOptions
from pipeline.data.split import split_rows
from pipeline.monitoring.drift import measure_drift
from pipeline.reports.data_summary import summarize_data
from pipeline.reports.drift_plots import _draw_distributions, compute_cumulative_fractions
from pipeline.reports.interpretation import compute_partial_dependence
from pipeline.reports.pages import write_drift_page
from pipeline.utils.formatting import format_distinct_numbers, format_estimate, format_number, format_signed_number


@pytest.mark.parametrize(
    ("shop_count", "dtype", "expected_shops"),
    [(12, object, range(12)), (12, float, range(12)), (100, object, [*range(10), *range(90, 100)])],
)
def test_dependence_includes_rare_lowest_and_highest_values(shop_count, dtype, expected_shops):
    shops = np.r_[0, shop_count - 1, np.arange(1, shop_count - 1).repeat(15)]
    sample = {"shop": shops.astype(str).astype(dtype)}
    model = SimpleNamespace(bounds=(None, None), predict_values=lambda values: 10 * values["shop"].astype(float))
    curve = compute_partial_dependence(model, sample, model.predict_values(sample), "shop")
    assert sorted(curve.index.astype(float)) == list(expected_shops)


def summarize_frame(directory, frame):
    data, settings = load_table(directory, frame, test_size=0)
    return summarize_data(data, split_rows(data, settings))


def test_category_effect_is_not_reported_as_heteroscedasticity(tmp_path):
    frame = make_linear_frame(1000)
    kind = np.where(frame["size"] < 6, "C", frame["kind"])
    y = frame["y"] + 10 * (kind == "A") - 10 * (kind == "B") - 5 * (frame["kind"] == "B")
    assert "heteroscedasticity" not in " ".join(summarize_frame(tmp_path, frame.assign(kind=kind, y=y)).findings)


def test_heteroscedasticity_ratio_excludes_category_effect(tmp_path):
    frame, random = make_linear_frame(3000), np.random.default_rng(5)
    mean = frame["size"] + 30 * (frame["kind"] == "B")
    y = mean + random.normal(size=3000) * np.where(frame["kind"] == "B", 3, 1)
    (finding,) = summarize_frame(tmp_path, frame.assign(y=y)).findings
    assert float(re.search(r"are ([\d.]+) times as large in the highest", finding)[1]) == pytest.approx(3, abs=0.3)


@given(st.floats(-1e9, 1e9), st.floats(1e-3, 1e8))
def test_formatted_numbers_have_thousands_separators(value, standard_error):
    text = " ".join(
        [
            format_number(value),
            format_number(value, 6),
            format_estimate(value, standard_error),
            format_signed_number(value, standard_error),
        ]
    )
    assert not re.search(r"(?<![.\d])\d{4}|e\+", text)


def test_thousands_separator_is_omitted_only_for_years(tmp_path):
    assert format_estimate(50_603, 3_012) == "50,603 ± 3,000"
    assert format_distinct_numbers([1950.0, 9500.0]) == ["1,950", "9,500"]
    columns = summarize_frame(tmp_path, make_linear_frame().assign(built=1950 + np.arange(300) % 70)).columns
    assert columns[-1].statistics.startswith("1950 to 2019")


@pytest.fixture(scope="module")
def measure_frame(tmp_path_factory):
    """Return a function that monitors a frame against a model without test rows."""
    directory = tmp_path_factory.mktemp("monitor")
    saved = train_saved_model(directory, make_linear_frame(), test_size=0)

    def measure_frame(frame):
        frame.to_parquet(directory / "new.parquet")
        return measure_drift(saved, directory / "new.parquet", ReadOptions())

    return measure_frame


@pytest.mark.slow
@pytest.mark.parametrize("shift", [-50, -3, 3, 50])
def test_drift_curve_spans_values_outside_training_range(measure_frame, shift):
    frame = make_linear_frame(1000, seed=1).assign(size=lambda rows: rows["size"] + shift)
    comparison = measure_frame(frame).compared["size"]
    values, training, current = compute_cumulative_fractions(comparison)
    assert current == pytest.approx([(frame["size"] <= value).mean() for value in values], abs=0.002)
    assert (training[-1], current[-1]) == pytest.approx((1, 1))
    left, right = _draw_distributions("size", comparison).axes[0].get_xlim()
    assert left <= min(frame["size"].min(), 1.1)
    assert right >= max(frame["size"].max(), 9.9)


def test_one_extreme_value_does_not_compress_drift_plot(measure_frame):
    frame = make_linear_frame(1000, seed=1)
    frame.loc[0, "size"] = 1e9
    assert _draw_distributions("size", measure_frame(frame).compared["size"]).axes[0].get_xlim()[1] < 11


def test_drift_report_uses_cross_validation_reference_without_test_rows(measure_frame, tmp_path):
    drift = measure_frame(make_linear_frame(seed=1).assign(y=lambda rows: rows["y"] + 5))
    assert re.match(
        r"Degraded: .* in cross-validation\. .*\(in cross-validation: 0\.\d+; nominal coverage: 90%\)\.", drift.verdict
    )
    write_drift_page(tmp_path / "page.html", "table", 1, drift)
    assert not re.search("(its|the) test|could not be drawn", (tmp_path / "page.html").read_text())

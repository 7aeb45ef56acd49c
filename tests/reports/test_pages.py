import base64
import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from factories import ALL_FAMILIES, load_table, make_daily_frame, make_linear_frame
from pipeline.config.model_settings import ModelSettings
from pipeline.data.split import split_rows
from pipeline.reports.data_summary import summarize_data
from pipeline.reports.pages import write_data_page
from pipeline.tracking.history import get_past_runs
from pipeline.tracking.registry import Registry
from pipeline.utils.formatting import format_markdown_table
from processes import find_program

LONG_NAME = "a_name_with_no_place_to_break_" * 3
MARKUP = '<img src="http://127.0.0.1:9/x" onerror="document.title=1">'


def summarize_frame(directory, frame, **settings):
    data, settings = load_table(directory, frame, **settings)
    return summarize_data(data, split_rows(data, settings))


def test_report_escapes_markup_and_makes_no_network_requests(train_via_api, tmp_path):
    frame = make_linear_frame().replace({"A": MARKUP}).set_axis(["面積 $a$", "<b>kind</b>", "price[$]"], axis=1)
    frame[LONG_NAME] = np.where(frame.index % 2, LONG_NAME, "`x`")
    result = train_via_api(frame, **ALL_FAMILIES, target="price[$]", segments=["<b>kind</b>", LONG_NAME], report=True)
    source = Path(result.report).read_text()
    svg_text = "".join(base64.b64decode(text).decode() for text in re.findall(r"svg\+xml;base64,([^\"]+)", source))
    assert ">面積 $a$<" in svg_text and "could not be drawn" not in source
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=find_program("chromium"), args=arguments).new_page(
            viewport={"width": 375, "height": 700}
        )
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(result.report).as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [Path(result.report).as_uri()]
        assert (
            page.locator("b").count() == 0
            and "<b>kind</b>" in page.inner_text("body")
            and MARKUP in page.inner_text("body")
        )
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert "`x`" in page.inner_text("body")
        for table in page.locator("table.segments, #explained table, #coefficients").all():
            assert table.bounding_box()["width"] <= 375 - 2 * 16


def read_report_text(result):
    page = Path(result.report).read_text()
    assert "could not be drawn" not in page and "`" not in page
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def test_report_shows_champion_and_run_history(train_via_api, client):
    settings = {"metric": "mae", "segments": "shop", "gate": {"confidence": 0.9}, "report": True}
    first = train_via_api(make_daily_frame(), **settings)
    text = read_report_text(first)
    assert "Version 1 (sklearn) is a linear model" in text and "fitted again on all 4,000 rows" in text
    assert re.search(
        "Most important features: price .*, shop .*over the test period.*Error by shop.*has 80% confidence", text
    )
    assert len(first.segments["shop"]) == 20 and "Run history" not in text
    table = pd.read_parquet(first.test_predictions)
    assert (table.prediction - table.y).abs().mean() == pytest.approx(first.models["sklearn"]["test_mae"])
    artifacts = {artifact.path for artifact in client.list_artifacts(first.run_id)}
    assert {"test_predictions.parquet", "report.html", "plots"} <= artifacts
    assert re.fullmatch(r"1\.\d+ ± 0\.0\d+", first.leaderboard[-1][3]) and "MAE" in first.leaderboard[0][3]

    second = train_via_api(make_daily_frame().head(1800), **settings)
    text = read_report_text(second)
    assert second.held and "A run is held when" in text and "The last 2 runs" in text
    assert re.search(r"Version 1 \(sklearn\) is a linear model. It was trained on .*Interpretation of version 1", text)
    Registry(client, "table").promote_version(2)
    experiment = client.get_run(first.run_id).info.experiment_id
    runs = get_past_runs(client, experiment, "table", ModelSettings(metric="mae"))
    assert [(run.promoted, run.held, run.has_manual_champion_change) for run in runs] == [
        (True, False, False),
        (False, True, True),
    ]
    assert [run.challenger_score for run in runs] == [each.models["sklearn"]["test_mae"] for each in (first, second)]


def test_single_feature_report_plots_fitted_curve_without_test_rows(train_via_api):
    result = train_via_api(make_linear_frame().drop(columns="kind"), report=True, test_size=0)
    assert "not promoted" in read_report_text(result) and result.test_predictions is None
    assert (Path(result.report).parent / "plots/fit.png").read_bytes().startswith(b"\x89PNG")


NOISE = np.random.default_rng(3).normal(size=300)


@pytest.mark.parametrize(
    ("transform", "finding"),
    [
        (lambda frame: frame, None),
        (lambda frame: frame.assign(y=np.exp(NOISE)), "skewed to the right"),
        (lambda frame: frame.assign(twin=frame["size"] + NOISE / 10), "are collinear"),
        (lambda frame: frame.assign(y=frame["size"] * (9 + NOISE)), "error grows"),
        (lambda frame: frame.iloc[[*range(300), *range(30)]], "30 training rows .* duplicate"),
        (lambda frame: frame.assign(other=np.r_[99, NOISE[1:]]), r"'other' has 1 outlier \(99\)"),
    ],
)
def test_data_diagnostics_report_only_injected_defect(tmp_path, transform, finding):
    findings = summarize_frame(tmp_path, transform(make_linear_frame()), test_size=0).findings
    assert len(findings) == bool(finding) and all(re.search(finding, text) for text in findings)


def test_plot_error_does_not_affect_other_plots(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.reports.data_plots._draw_correlations", lambda _: 1 / 0)
    write_data_page(tmp_path / "page.html", summarize_frame(tmp_path, make_linear_frame()), [])
    page = (tmp_path / "page.html").read_text()
    assert page.count("could not be drawn") == 1 and page.count("<img") == 3


def test_markdown_table_escapes_special_characters():
    assert format_markdown_table([["a|b"], ["<i>"]]) == "| a&#124;b |\n| --- |\n| &#60;i&#62; |"

"""Tests of the report of a run that does not replace the champion."""

from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import pipeline
from factories import QUICK, make_daily_frame
from pipeline.utils.formatting import format_estimate
from processes import find_program


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=find_program("chromium"), args=arguments)
        yield browser.new_page(viewport={"width": 375, "height": 700})


def train_champion_and_challenger(page, champion_report):
    """Open the report of a challenger that is held, since most rows are missing. Return the champion's result."""
    frame = make_daily_frame(days=80, shops=25)
    settings = {**QUICK, "target": "y", "name": "shops", "segments": ["shop"]}
    champion = pipeline.train(frame, **settings | {"horizon": "4d", "report": champion_report})
    truncated = frame[frame["day"] < pd.Timestamp("2024-01-30")]
    challenger = pipeline.train(truncated, **settings | {"horizon": "2d", "report": True, "metric": "mae"})
    assert challenger.champion == 1
    page.goto(Path(challenger.report).as_uri())
    return champion


def test_report_shows_stored_diagnostics_and_horizon_of_champion(client, page):
    champion = train_champion_and_challenger(page, champion_report=True)
    serving = " ".join(page.inner_text("#serving").split())
    assert (
        format_estimate(champion.models["sklearn"]["test_rmse"], champion.standard_errors["sklearn"]["test"]) in serving
    )
    assert "horizon is 4 days" in serving
    assert "valid for up to 4 days" in serving
    assert "2 days" not in serving
    assert "horizon is 2 days" in page.inner_text("#challenger")
    assert page.locator("#errors-1 img").count() == page.locator("#errors-2 img").count() == 3
    assert "RMSE" in page.inner_text("#errors-1 table.segments")
    assert "MAE" in page.inner_text("#errors-2 table.segments")

    # On a phone, no row is clipped, and hidden rows have a control that shows them.
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every(e => e.scrollHeight <= e.clientHeight + 1)")
    visible_rows = page.locator("#errors-1 table.segments").first.locator("tr:visible")
    assert visible_rows.count() < 26
    page.locator("#errors-1").get_by_label("Show all 25 segments").check()
    assert visible_rows.count() == 26


def test_report_shows_horizon_of_champion_without_diagnostics(client, page):
    train_champion_and_challenger(page, champion_report=False)
    serving = page.inner_text("#serving")
    assert "horizon is 4 days" in serving
    assert "the best constant has" in serving
    assert "stored no residuals or segments" in serving
    assert page.locator("#errors-1").count() == 0

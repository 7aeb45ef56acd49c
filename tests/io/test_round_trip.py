"""Random typed tables round-trip with equal rows, values and row hashes, in every format and dialect."""

import csv
import zipfile
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd
import pytest

from factories import load_table
from pipeline.data.row_hashing import hash_rows

ROW_COUNT = 60
CATEGORIES = [
    "Total Wine",
    "Sum 41",
    "Köln",
    "NA",
    "None",
    "a, b",
    "x;y",
    'the 5" one',
    "#1",
    "two\nlines",
    "Note: a b c d",
]
DATE_FORMATS = ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%d-%b-%y %H:%M"]


def make_random_table(rng):
    frame = pd.DataFrame(
        {
            "label": rng.choice(CATEGORIES, ROW_COUNT),
            "amount": (rng.normal(size=ROW_COUNT) * 10.0 ** rng.integers(1, 7)).round(2),
            "count": rng.integers(0, 9, ROW_COUNT).astype(float),
            "moment": np.datetime64("2001-01-01", "us") + rng.integers(0, 10**7, ROW_COUNT).astype("m8[m]"),
            "code": [f"{code:05}" for code in rng.integers(0, 9, ROW_COUNT)],
            "weight": rng.uniform(1, 99, ROW_COUNT).round(1),
        }
    )
    frame = frame.mask(rng.random(frame.shape) < 0.1).assign(y=rng.normal(size=ROW_COUNT).round(4))
    return frame[rng.permutation(frame.columns)]


def write_text(path, frame, rng):
    decimal, unit = rng.choice([".", ","]), rng.choice(["", " kg", "kg", " €"])
    weights = frame.weight.map(lambda weight: f"{weight}{unit}".replace(".", decimal), na_action="ignore")
    frame.assign(weight=weights).to_csv(
        path,
        index=False,
        sep=rng.choice(list(",;\t|")),
        decimal=decimal,
        date_format=str(rng.choice(DATE_FORMATS)),
        na_rep=rng.choice(["", "N/A", "?"]),
        quoting=int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        lineterminator=rng.choice(["\n", "\r\n"]),
        encoding=rng.choice(["utf-8", "utf-8-sig", "cp1252", *["utf-16"] * (path.suffix == ".csv")]),
    )


def write_open_document(path, frame, _rng):
    def format_cell(value):
        if pd.isna(value):
            return "<table:table-cell/>"
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{escape(value)}</text:p></table:table-cell>'
        if isinstance(value, pd.Timestamp):
            return f'<table:table-cell office:value-type="date" office:date-value="{value.isoformat()}"/>'
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'

    rows = [frame.columns, *frame.itertuples(index=False)]
    body = "".join(f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows)
    namespaces = " ".join(
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as workbook:
        workbook.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        workbook.writestr("META-INF/manifest.xml", "<manifest/>")
        workbook.writestr(
            "content.xml", f'<sheets {namespaces}><table:table table:name="data">{body}</table:table></sheets>'
        )


def write_excel(path, frame, rng):
    frame.to_excel(path, index=False, startrow=rng.integers(3), startcol=rng.integers(3))


WRITERS = {
    **dict.fromkeys(["csv", "csv.gz", "csv.bz2", "csv.xz", "zip"], write_text),
    "parquet": lambda path, frame, rng: frame.to_parquet(path, row_group_size=rng.integers(7, 99)),
    "xlsx": write_excel,
    "ods": write_open_document,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extension", "seed"),
    [(extension, seed) for extension in WRITERS for seed in range(30 if extension == "csv" else 4)],
)
def test_random_table_round_trips(tmp_path, extension, seed):
    rng = np.random.default_rng([seed, list(WRITERS).index(extension)])
    frame = make_random_table(rng)
    WRITERS[extension](tmp_path / f"t.{extension}", frame, rng)
    data, _ = load_table(tmp_path, None, f"t.{extension}")

    expected = {name: cells.to_numpy() for name, cells in frame.items()}
    for name in ("label", "code"):
        expected[name] = np.array([None if pd.isna(cell) else cell.replace("\n", " ") for cell in frame[name]])
    for name, values in expected.items():
        np.testing.assert_array_equal(data.values[name], values, name)
    assert np.array_equal(hash_rows(data.values), hash_rows(expected)) and not data.warnings

"""Time scoring of many small CSV files against pandas, and `inspect` of one large file against another release."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import PIPELINE, create_temporary_home, time_command, time_fastest_run
from scale import write_table
from sources import LINEAR_FLAGS, PANDAS_SCRIPT, READ_DIRECTORY

FILE_ROWS = 5


def time_small_files(directory: Path, file_count: int, column_count: int, repeats: int) -> None:
    """Time `predict` on `file_count` files. The startup time is that of scoring one of them."""
    source = write_table(directory / "small.csv", FILE_ROWS * file_count, column_count)
    header, *lines = source.read_text().splitlines(keepends=True)
    (parts := directory / "parts").mkdir()
    for index in range(file_count):
        (parts / f"{index}.csv").write_text("".join([header, *lines[FILE_ROWS * index : FILE_ROWS * (index + 1)]]))
    time_command(PIPELINE, "train", source, "--target", "y", *LINEAR_FLAGS)
    startup, total = (
        time_fastest_run(repeats, PIPELINE, "predict", "small", path, "-o", directory / "out.csv").seconds
        for path in (parts / "0.csv", parts)
    )
    pandas = min(
        float(time_command(sys.executable, "-c", PANDAS_SCRIPT.format(READ_DIRECTORY), parts).output)
        for _ in range(repeats)
    )
    print(
        f"predict, {file_count:,} files of {FILE_ROWS} x {column_count}: {total:.2f} s, of which start-up "
        f"{startup:.2f} s; pandas reads them in {pandas:.2f} s; ratio {(total - startup) / pandas:.2f}",
        flush=True,
    )


def time_large_file(directory: Path, row_count: int, commands: list[Path], repeats: int) -> None:
    with ProcessPoolExecutor(1) as pool:  # A child's peak memory starts from its parent's.
        source = pool.submit(write_table, directory / "large.csv", row_count, 30).result()
    for command in commands:
        result = time_fastest_run(repeats, command, "inspect", source, "--target", "y")
        print(f"inspect, {row_count:,} x 30, {command}: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=3_000)
    parser.add_argument("--columns", nargs="*", type=int, default=[10, 30], help="Widths of the small files.")
    parser.add_argument("--rows", nargs="*", type=int, default=[1_000_000], help="Lengths of the large file.")
    parser.add_argument("--baseline", type=Path, help="Another release's `pipeline` command.")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for column_count in args.columns:
        with create_temporary_home() as directory:
            time_small_files(directory, args.files, column_count, args.repeats)
    for row_count in args.rows:
        with create_temporary_home() as directory:
            time_large_file(directory, row_count, [PIPELINE, *filter(None, [args.baseline])], args.repeats)


if __name__ == "__main__":
    main()

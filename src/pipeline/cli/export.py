"""The command that exports a model."""

from pathlib import Path

import click

from pipeline.cli import options
from pipeline.utils.console import print_line
from pipeline.utils.environment import disable_garbage_collection


@click.command()
@click.argument("name")
@options.declare_option(
    "--output", "-o", type=options.PATH, required=True, metavar="DIRECTORY", help="A new directory, or an older export."
)
@click.option("--no-explanations", is_flag=True, help="Leave out the training rows that explanations need.")
def export(name: str, output: Path, no_explanations: bool) -> None:
    """Write a model and its scoring code to a directory."""
    with disable_garbage_collection():
        from pipeline.export.raw_values import describe_raw_values, remove_background
        from pipeline.export.writer import check_output_directory, find_unpackaged_modules, write_export
        from pipeline.tracking.references import load_model

        check_output_directory(output)
        model = load_model(name)
    if no_explanations:
        model = remove_background(model)
    write_export(model, output)
    print_line(f"Exported {model.version_text} of {model.name} to {output}. Start with {output / 'README.md'}.")
    print_line("\n- ".join(["These raw values remain in it:", *describe_raw_values(model)]))
    for module in find_unpackaged_modules(model):
        print_line(
            f"warning: The module {module!r} of a custom estimator is in no installed package, so requirements.txt "
            f"cannot name it. Copy it into {output}, beside predict.py.",
            err=True,
        )

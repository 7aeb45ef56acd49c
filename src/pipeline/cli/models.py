"""The commands that show a model's versions, choose its champion, and remove older ones."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli import options
from pipeline.utils.console import print_line
from pipeline.utils.environment import disable_garbage_collection
from pipeline.utils.formatting import format_number, format_table

if TYPE_CHECKING:
    from pipeline.tracking.registry import Registry


@contextmanager
def open_model_registry(name: str) -> Iterator[Registry]:
    """Yield the registry of the model `name`. Store errors in the block are translated to PipelineError."""
    with disable_garbage_collection():
        from pipeline.tracking.registry import open_registry
        from pipeline.tracking.store import translate_errors
    with translate_errors():
        yield open_registry(name)


@click.command()
@click.argument("name")
@options.as_json
def models(name: str, as_json: bool) -> None:
    """List a model's versions and promotions."""
    from pipeline.tracking.registry import open_registry_for_reading
    from pipeline.tracking.run_results import find_open_hold
    from pipeline.tracking.store import translate_errors

    with translate_errors():
        registry = open_registry_for_reading(name)

        def describe_versions(member: Registry) -> tuple[dict[str, Any], str]:
            overview = member.get_overview() | {"hold": find_open_hold(member)}
            return overview, _format_overview(member.name, overview)

        _print_for_each_target(registry, describe_versions, as_json)


def _format_overview(name: str, overview: dict[str, Any]) -> str:
    rows = [("version", "family", "cv RMSE", "test RMSE", "aliases", "created (UTC)", "run", "label")]
    for entry in overview["versions"]:
        errors = format_number(entry["cv_rmse"]), format_number(entry["test_rmse"])
        origin = entry["time"][:16].replace("T", " "), entry["run_id"] or "", entry["label"] or ""
        rows.append((entry["version"], entry["family"], *errors, ", ".join(entry["aliases"]), *origin))
    sections = [format_table(rows)]
    if history := [
        (entry["time"][:19].replace("T", " "), entry["version"], entry["by"]) for entry in overview["history"]
    ]:
        sections.append(format_table([("promoted (UTC)", "version", "by"), *history]))
    if overview["pinned"]:
        sections.append(f"The champion is pinned until `pipeline unpin {name}`.")
    return "\n\n".join(filter(None, [*sections, overview["hold"]]))


def _print_for_each_target(
    registry: Registry, action: Callable[[Registry], tuple[dict[str, Any], str]], as_json: bool
) -> None:
    """Print the JSON object or the text that `action` returns for `registry`, or for each of its targets."""
    if members := registry.get_members():
        outputs = {target: action(member) for target, member in members.items()}
        document = {"targets": {target: output[0] for target, output in outputs.items()}}
        text = "\n\n".join(f"{members[target].name}\n{output[1]}" for target, output in outputs.items())
    else:
        document, text = action(registry)
    print_line(json.dumps(document) if as_json else text)


@click.command()
@click.argument("name")
@click.argument("version")
def promote(name: str, version: str) -> None:
    """Make a version the champion, and pin it."""
    with open_model_registry(name) as registry:
        _print_pinned_champion(name, registry.require_single_target().promote_version(version))


@click.command()
@click.argument("name")
def rollback(name: str) -> None:
    """Restore the previous champion, and pin it."""
    with open_model_registry(name) as registry:
        _print_pinned_champion(name, registry.require_single_target().roll_back_champion())


@click.command()
@click.argument("name")
def unpin(name: str) -> None:
    """Allow training runs to promote again."""
    with open_model_registry(name) as registry:
        for member in registry.list_members():
            member.unpin_champion()
    print_line(f"Runs may promote versions of {name} again.")


@click.command()
@click.argument("name")
@options.declare_option(
    "--keep", type=click.IntRange(min=1), required=True, help="The number of runs of each kind to keep."
)
@click.option("--dry-run", is_flag=True, help="Only print what would be removed.")
@options.as_json
def prune(name: str, keep: int, dry_run: bool, as_json: bool) -> None:
    """Remove older runs, with their versions and files."""
    with open_model_registry(name) as registry:
        from pipeline.tracking import pruning

        def prune_member(member: Registry) -> tuple[dict[str, Any], str]:
            result = pruning.prune_runs(member, keep, dry_run)
            return vars(result), f"{'Would remove' if dry_run else 'Removed'} {result}."

        _print_for_each_target(registry, prune_member, as_json)
        if registry.get_members() and (own_result := pruning.prune_runs(registry, keep, dry_run)).runs:
            print_line(f"{name}\n{'Would remove' if dry_run else 'Removed'} {own_result}.", err=as_json)  # scoring runs


def _print_pinned_champion(name: str, version: int) -> None:
    print_line(f"Version {version} is the champion of {name}, pinned until `pipeline unpin {name}`.")

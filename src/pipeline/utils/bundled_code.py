"""The code that is bundled with a model: only the modules that its loader imports, directly or indirectly."""

import ast
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[1]


def copy_code(loader: str, directory: Path) -> None:
    """Make `directory` a package `pipeline` from which the module `loader` can be imported and used."""
    for file in _find_imported_files(loader):
        copy = directory / file.relative_to(_ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
        if file.name == "__init__.py" and (templates := file.with_name("templates")).is_dir():
            shutil.copytree(templates, copy.with_name("templates"))


@cache
def _find_imported_files(loader: str) -> frozenset[Path]:
    files, pending_names = set(), [loader]
    while pending_names:
        name = pending_names.pop()
        path = _ROOT.joinpath(*name.split(".")[1:])
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if name.partition(".")[0] == "pipeline" and file.is_file() and file not in files:
            files.add(file)
            pending_names += [name.rpartition(".")[0], *_iterate_imports(ast.parse(file.read_bytes()))]
    return frozenset(files)


def _iterate_imports(node: ast.AST) -> Iterator[str]:
    """Yield each imported name that may be a module, including within functions but not under TYPE_CHECKING."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
    is_type_checking = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if isinstance(node, ast.If) and is_type_checking else ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):  # An expression contains no import statement.
            yield from _iterate_imports(child)

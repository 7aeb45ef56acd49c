"""Rendering of a page's template. It needs no plotting library."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from pipeline.errors import format_list
from pipeline.utils import formatting
from pipeline.utils.files import write_atomically

_PREVIEW_ROW_COUNT = 15  # of a collapsed table


def _format_inline_code(sentence: str) -> Markup:
    """Return `sentence` as HTML with its backtick spans as code. Quoted text is user data and is only escaped."""
    tokens = re.split(r"""((?<!\w)'[^']*'|"[^"]*"|`[^`]+`)""", sentence)
    return Markup().join(
        Markup("<code>{}</code>").format(token[1:-1]) if index % 2 and token[0] == "`" else token
        for index, token in enumerate(tokens)
    )


def render_page(path: Path, template: str, **context: Any) -> None:
    loader = FileSystemLoader(Path(__file__).parent / "templates")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "number": formatting.format_number,
        "rounded": lambda value: formatting.format_number(float(f"{value:.2g}")),
        "estimate": formatting.format_estimate,
        "signed": formatting.format_signed_number,
        "cell": formatting.format_cell,
        "size": formatting.format_size,
        "format_list": format_list,
        "inline_code": _format_inline_code,
        "percent": "{:z.1%}".format,
        "count": "{:,}".format,
    }
    environment.globals["preview_row_count"] = _PREVIEW_ROW_COUNT
    timestamp = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    with write_atomically(path) as temporary_path:
        page = environment.get_template(template).render(timestamp=timestamp, **context)
        temporary_path.write_text(page, "utf-8")

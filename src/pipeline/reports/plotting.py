"""Plotting primitives, and the rendering of figures as inline images. A failed plot does not fail the run."""

import base64
import io
import logging
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, MaxNLocator

from pipeline.data.training_set import subsample
from pipeline.utils.parallel.jobs import map_jobs

log = logging.getLogger(__name__)

# Okabe and Ito's palette, which color-blind readers can distinguish.
BLUE, ORANGE, GREEN, RED, SKY, PINK, GRAY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#56B4E9",
    "#CC79A7",
    "#555555",
)
COLORS = (BLUE, ORANGE, GREEN, PINK, SKY, GRAY)
MARKERS = "os^Dv<"
MAX_POINTS = 500
_WIDTH = 4.4  # inches; legible on a phone
_MAGNITUDE_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
_UNICODE_FONT_PREFIXES = (
    "Noto Sans CJK",
    "Noto Sans",
    "Arial Unicode",
    "PingFang",
    "Hiragino Sans",
    "Microsoft YaHei",
    "Malgun",
)
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # The browser draws the text, with fonts for every script.
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.unicode_minus": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.3,
}


@dataclass(frozen=True)
class Plot:
    caption: str
    source: str | None  # a data URI; None if drawing failed


@dataclass(frozen=True, repr=False)
class _PlotRequest:
    section: str
    caption: str
    draw: Callable[[], Figure]
    key: str | None


@dataclass
class PlotCollection:
    """The plots of a page. They are drawn together, in parallel, by `render`."""

    _requests: list[_PlotRequest] = field(default_factory=list)

    def add(self, section: str, caption: str, draw: Callable[..., Figure], *args: Any, key: str | None = None) -> None:
        """Append the figure `draw(*args)` to `section`. With a `key`, it also gets a PNG copy."""
        self._requests.append(_PlotRequest(section, caption, partial(draw, *args), key))

    def render(self) -> tuple[dict[str, list[Plot]], dict[str, bytes]]:
        """Return the plots by section, and the PNG copies by key."""
        sections: dict[str, list[Plot]] = {}
        images = {}
        for request, (source, image) in zip(self._requests, map_jobs(_draw_plot, self._requests), strict=True):
            sections.setdefault(request.section, []).append(Plot(request.caption, source))
            if request.key and image:
                images[request.key] = image
        return sections, images


def _draw_plot(request: _PlotRequest) -> tuple[str | None, bytes | None]:
    """Return the data URI and the PNG copy of `request`. If drawing raises, log a warning and return None for them."""
    source = image = None
    try:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            matplotlib.rcParams["font.family"] = ["DejaVu Sans", "sans-serif"]
            figure = request.draw()
            source = "data:image/svg+xml;base64," + base64.b64encode(_render_figure(figure, "svg")).decode()
            if request.key:
                for text in figure.findobj(matplotlib.text.Text):
                    if not text.get_text().isascii():
                        text.set_fontfamily(_list_installed_fonts())
                image = _render_figure(figure, "png")
    except Exception as error:
        log.warning("Failed to render the plot %r: %s", request.caption, error)
    return source, image


def _render_figure(figure: Figure, image_format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=150)
    return buffer.getvalue()


@cache
def _list_installed_fonts() -> list[str]:
    names = sorted(
        {font.name for font in font_manager.fontManager.ttflist if font.name.startswith(_UNICODE_FONT_PREFIXES)}
    )
    return ["DejaVu Sans", *names]


def create_axes(
    x_label: str, y_label: str, height: float = 2.9, left: float = 0.85, bottom: float = 0.55, top: float = 0.15
) -> tuple[Figure, Axes]:
    """Return a figure and its axes. Sizes are in inches; margins are fixed, since a layout engine renders twice."""
    figure = Figure(figsize=(_WIDTH, height))
    axes = figure.add_axes((left / _WIDTH, bottom / height, 1 - (left + 0.25) / _WIDTH, 1 - (bottom + top) / height))
    axes.set_xlabel(truncate_text(x_label, 42))
    axes.set_ylabel(truncate_text(y_label, int(height * 11)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3))
        axis.set_major_formatter(TickFormatter())
    # Automatic label positioning would measure every tick label.
    blended_transform = matplotlib.transforms.blended_transform_factory(axes.transAxes, figure.transFigure)
    axes.xaxis.set_label_coords(0.5, 0.22 / height, figure.transFigure if left > 1 else blended_transform)
    axes.yaxis.set_label_coords(0.2 / _WIDTH, (bottom + (height - bottom - top) / 2) / height, figure.transFigure)
    axes.set_title("", y=1)
    return figure, axes


def add_legend(axes: Axes, column_count: int = 3, marker_scale: float = 1.8) -> None:
    legend = axes.legend(
        loc="lower left", bbox_to_anchor=(-0.02, 1), ncols=column_count, borderaxespad=0, markerscale=marker_scale
    )
    for handle in filter(None, legend.legend_handles):
        handle.set_alpha(1)


def draw_scatter(axes: Axes, x: Any, y: Any, color: str = BLUE, max_points: int = MAX_POINTS, **style: Any) -> None:
    indices = subsample(max_points, np.arange(len(x)))
    style = {"marker": "o", "markersize": 3, "alpha": 0.5, "markeredgewidth": 0, **style}
    axes.plot(np.asarray(x)[indices], np.asarray(y)[indices], linestyle="", color=color, **style)


def draw_bars(labels: Iterable[str], values: Any, x_label: str, y_label: str, **style: Any) -> Figure:
    """Return a horizontal bar chart of `values`, with the first of `labels` at the top."""
    names = [truncate_text(label, 20) for label in labels]
    figure, axes = create_axes(x_label, y_label, 0.9 + 0.22 * max(len(names), 3), left=compute_margin(names))
    axes.barh(range(len(names)), values, **{"color": BLUE, **style})
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    return figure


def compute_margin(labels: list[str]) -> float:
    return 0.55 + 0.08 * max(map(_measure_text_width, labels))


class TickFormatter(Formatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return format_tick_labels([x])[0]

    def format_ticks(self, values: list[float]) -> list[str]:
        return format_tick_labels(values)


def format_tick_labels(values: Sequence[float], digits: int = 4) -> list[str]:
    """Return short labels for `values`, with at least `digits` digits and an error within 5% of the tick spacing."""
    spacing = np.diff(np.unique(values)).min(initial=np.inf)
    values = [0.0 if abs(value) < 1e-9 * spacing < np.inf else value for value in values]
    while digits < 15 and any(abs(float(f"{value:.{digits}g}") - value) > spacing / 20 for value in values):
        digits += 1
    rounded, largest = [float(f"{value:.{digits}g}") for value in values], max(map(abs, values), default=0)
    size, suffix = next((unit for unit in _MAGNITUDE_SUFFIXES if max(unit[0], 1e4) <= largest < 1e15), (1, ""))
    full_labels = [f"{value:z.15g}" for value in rounded]
    abbreviated_labels = [f"{value / size:z.15g}{suffix if value else ''}" for value in rounded]
    return min(full_labels, abbreviated_labels, key=lambda labels: sum(map(len, labels)))


def truncate_text(text: str, max_width: int) -> str:
    """Return `text` truncated to `max_width` in the middle, since long names often differ only at their ends."""
    text = "".join(character for character in str(text) if character.isprintable())
    if _measure_text_width(text) <= max_width:
        return text
    kept_length = max(max_width * len(text) // _measure_text_width(text) - 1, 2)
    return f"{text[: kept_length - kept_length // 2]}…{text[-(kept_length // 2) :]}"


def _measure_text_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)

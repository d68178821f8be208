"""A figure that keeps the numbers drawn on it."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from scaling.io.numbers import format_count, number
from scaling.io.tables import csv_bytes

LAW_COLOUR, MARK_COLOUR, FAINT = "#1f5fa8", "#c8401e", "0.68"
FLOPS = "Training FLOPs"  # the label of an axis whose ticks are written as 3e18, not as 3B
MAX_NAMED = 8  # more series than this get a colour bar instead of a legend
_MAX_IN_LEGEND = 40
_FALLBACK_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "PingFang SC", "Microsoft YaHei", "Arial Unicode MS")
_COLOURS = ("0.2", LAW_COLOUR, "#e08214", "#1b8a5a", "#8a5fb8", "#d6408b", "#2aa5c0", "#8c6d31", "#9aa820", "0.6")
_SHADES = ListedColormap(matplotlib.colormaps["viridis"](np.linspace(0, 0.88, 256)))  # its yellow end is too pale
# Without dates, so that the same table gives the same bytes.
_FORMATS: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "png": {}, "svg": {"Date": None}}


@contextlib.contextmanager
def style() -> Iterator[None]:
    installed = set(font_manager.get_font_names())
    fonts = {"font.family": ["sans-serif", *(name for name in _FALLBACK_FONTS if name in installed)]}
    sheet = str(resources.files("scaling.report") / "paper.mplstyle")
    with matplotlib.style.context(["default", sheet, fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the page's own figures leave fonts to the browser
        yield


def _label_ticks(axis: Axis, is_flops: bool, most: int) -> None:
    """A few round values on a logarithmic axis, however short or long it is."""
    low, high = sorted(axis.get_view_interval())
    if high < low * (1.5 if is_flops else 1.001):  # values that would all get the same label
        low, high = low / 1.3, high * 1.3
        axis.set_view_interval(low, high, ignore=True)
    decades = np.log10(high / low)
    if decades < 0.7:
        axis.set_major_locator(ticker.MaxNLocator(min(most, 4) if is_flops else most + 1, steps=[1, 2, 5, 10]))
    else:
        decades *= 6 / most
        subs = (1, 2, 3, 5) if decades < 1 else (1, 2, 5) if decades < 1.4 else (1, 3) if decades < 2.3 else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=most))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda value, _: number(value, 2) if is_flops else tick_text(value))


def tick_text(value: float) -> str:
    return format_count(value) if value >= 1000 else f"{value:.4g}"


def plain(text: object, most: int = 44) -> str:
    """A user's text as a label: one short line, without the characters that SVG forbids."""
    line = "".join(each if each.isprintable() else " " for each in str(text))
    return line if len(line) <= most else f"{line[: most // 2]}…{line[1 - most // 2 :]}"


def series_style(index: int) -> dict[str, Any]:
    """The colour and marker of the series with this number. The first, a baseline, is black."""
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": "os^Dv<>PX"[index % 9]}


class Plot:
    def __init__(
        self, name: str, caption: str, panels: int = 1, across: int | None = None, wide: bool = False, height: float = 0
    ) -> None:
        across = across or min(panels, 4)
        down = -(-panels // across)
        self.name, self.caption, self.wide = name, caption, wide or across > 2
        width = 9.0 if self.wide else 5.4 if across == 1 else 6.6
        each = (3.0 if self.wide else 3.6) if down == 1 else min(2.5, 1.05 * width / across)
        self.figure = Figure(figsize=(width, height or down * each), layout="constrained")
        self._series: list[pd.DataFrame] = []
        self._ticks = 6 if across < 4 else 4 if across == 4 else 3
        places = self.figure.add_gridspec(down, across)
        self._places = (places[i] for i in range(panels))

    def panel(self, x: str, y: str, log_y: bool = True, log_x: bool = True) -> Axes:
        axes = self.figure.add_subplot(next(self._places))
        axes.set(xlabel=x, ylabel=y, xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
        return axes

    def legend(self, styles: Mapping[str, Mapping[str, Any]]) -> None:
        """Under the panels, where it hides nothing."""
        labels = [plain(name) for name in styles][:_MAX_IN_LEGEND]
        if not labels:
            return
        width, height = self.figure.get_size_inches()
        across = max(1, min(len(labels), int(width / (0.6 + 0.066 * max(map(len, labels))))))
        handles = [Line2D([], [], **own) for own in styles.values()][: len(labels)]
        self.figure.legend(handles, labels, loc="outside lower center", ncols=across)
        self.figure.set_size_inches(width, height + 0.18 * -(-len(labels) // across))

    def record(self, axes: Axes, series: str, **columns: Any) -> None:
        values = {name: column if isinstance(column, str) else np.asarray(column) for name, column in columns.items()}
        self._series.append(
            pd.DataFrame({"x_is": axes.get_xlabel(), "y_is": axes.get_ylabel(), "series": series, **values})
        )

    def points(self, axes: Axes, series: str, x: ArrayLike, y: ArrayLike, **styles: Any) -> None:
        axes.scatter(x, y, **{"s": 15, "linewidths": 0, "zorder": 3, **styles})
        self.record(axes, series, x=x, y=y)

    def line(self, axes: Axes, series: str, x: ArrayLike, y: ArrayLike, **styles: Any) -> None:
        axes.plot(x, y, **styles)
        self.record(axes, series, x=x, y=y)

    def join(self, axes: Axes, lines: Sequence[np.ndarray], colours: Any, alpha: float = 0.7) -> None:
        """Thin lines between points that are recorded elsewhere. As one artist, hundreds cost no more than one."""
        axes.add_collection(LineCollection(lines, colors=colours, linewidths=0.8, alpha=alpha), autolim=False)

    def bars(
        self,
        axes: Axes,
        series: str,
        x: ArrayLike,
        values: Any,
        columns: Mapping[str, Any] | None = None,
        show_bars: bool = True,
        **styles: Any,
    ) -> None:
        """`values` is as in `band`, with NaN where a point has no error bar. `columns` go to the figure's table."""
        y, low, high = values
        axes.plot(x, y, **styles)
        if show_bars and np.isfinite(low).any():
            axes.vlines(x, low, high, color=styles["color"], alpha=styles.get("alpha", 0.8), linewidth=0.9, zorder=1.9)
        self.record(axes, series, **(columns or {}), x=x, y=y, low=low, high=high)

    def band(
        self,
        axes: Axes,
        series: str,
        x: ArrayLike,
        values: Any,
        colour: Any = LAW_COLOUR,
        opacity: float = 0.15,
        **styles: Any,
    ) -> None:
        """`values` holds the line, then the low and the high end of its interval."""
        y, low, high = values
        axes.fill_between(x, low, high, color=colour, alpha=opacity, linewidth=0)
        axes.plot(x, y, color=colour, **styles)
        self.record(axes, series, x=x, y=y, low=low, high=high)

    def colour_bar(self, axes: Axes, values: Any, label: str) -> Callable[[Any], Any]:
        """Draws a colour bar over these values beside the panel, and returns the function from value to colour."""
        low, high = np.min(values), np.max(values)
        scale = ScalarMappable(LogNorm(low / 1.01, high * 1.01) if low > 0 else Normalize(low, high), _SHADES)
        bar = self.figure.colorbar(scale, ax=axes, label=label, aspect=30)
        bar.outline.set_visible(False)
        if len(levels := np.unique(values)) <= 10 and label == FLOPS:
            bar.set_ticks(levels.tolist(), labels=[number(level, 2) for level in levels])
            bar.minorticks_off()
        return scale.to_rgba

    @property
    def numbers(self) -> pd.DataFrame:
        return pd.concat(self._series)

    def render(self) -> dict[str, bytes]:
        """The figure in each format, and its numbers, by file extension."""
        for axes in self.figure.axes:
            for axis in (axes.xaxis, axes.yaxis):
                if axis.get_scale() == "log" and not isinstance(axis.get_major_locator(), ticker.FixedLocator):
                    _label_ticks(
                        axis, axis.get_label_text().startswith(FLOPS), self._ticks if axis is axes.xaxis else 6
                    )
        # Laid out once: a figure that kept its layout engine would be drawn twice for each file.
        ConstrainedLayoutEngine().execute(self.figure)
        self.figure.set_layout_engine(None)
        files = {"csv": csv_bytes(self.numbers)}
        for suffix, metadata in _FORMATS.items():
            buffer = io.BytesIO()
            self.figure.savefig(buffer, format=suffix, metadata=metadata)
            files[suffix] = buffer.getvalue()
        return files

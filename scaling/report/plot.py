"""A figure that keeps the numbers drawn on it."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import resources
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from scaling import storage
from scaling.laws.digits import number
from scaling.tables import write_csv
from scaling.units import format_count

LAW_COLOUR, MARK_COLOUR, FAINT = "#1f5fa8", "#c8401e", "0.68"
_SHADES = ListedColormap(matplotlib.colormaps["viridis"](np.linspace(0, 0.88, 256)))  # its yellow end is too pale
# Without dates, so that the same table gives the same bytes.
_FORMATS: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "png": {}, "svg": {"Date": None}}


def style() -> AbstractContextManager:
    return matplotlib.style.context(["default", str(resources.files("scaling.report") / "paper.mplstyle")])


def _label_ticks(axis: Axis, label: str) -> None:
    """Three to six round values on a logarithmic axis, however short or long it is."""
    low, high = sorted(axis.get_view_interval())
    if high < low * (1.5 if "FLOPs" in label else 1.001):  # values that would all get the same label
        low, high = low / 1.3, high * 1.3
        axis.set_view_interval(low, high, ignore=True)
    decades = np.log10(high / low)
    if decades < 0.7:
        axis.set_major_locator(ticker.MaxNLocator(4 if "FLOPs" in label else 7, steps=[1, 2, 5, 10]))
    else:
        subs = (1, 2, 5) if decades < 1.4 else (1, 3) if decades < 2.3 else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=6))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda value, _: tick_text(value, label))


def tick_text(value: float, label: str) -> str:
    if "FLOPs" in label:
        return number(value, 2)
    return format_count(value) if value >= 1000 else f"{value:.4g}"


class Plot:
    def __init__(self, name: str, caption: str, panels: int = 1) -> None:
        self.name, self.caption, self.wide = name, caption, panels > 2
        self.figure = Figure(
            figsize=(5.4, 3.6) if panels == 1 else (9.0, 3.0) if self.wide else (6.6, 3.6), layout="constrained"
        )
        self._series: list[pd.DataFrame] = []
        places = self.figure.add_gridspec(1, panels)
        self._places = (places[i] for i in range(panels))

    def panel(self, x: str, y: str, log_y: bool = True) -> Axes:
        axes = self.figure.add_subplot(next(self._places))
        axes.set(xlabel=x, ylabel=y, xscale="log", yscale="log" if log_y else "linear")
        return axes

    def record(self, axes: Axes, series: str, **columns: Any) -> None:
        values = {name: np.asarray(column) for name, column in columns.items()}
        self._series.append(
            pd.DataFrame({"x_is": axes.get_xlabel(), "y_is": axes.get_ylabel(), "series": series, **values})
        )

    def points(self, axes: Axes, series: str, x: ArrayLike, y: ArrayLike, **looks: Any) -> None:
        axes.scatter(x, y, **{"s": 15, "linewidths": 0, "zorder": 3, **looks})
        self.record(axes, series, x=x, y=y)

    def line(self, axes: Axes, series: str, x: ArrayLike, y: ArrayLike, **looks: Any) -> None:
        axes.plot(x, y, **looks)
        self.record(axes, series, x=x, y=y)

    def band(
        self,
        axes: Axes,
        series: str,
        x: ArrayLike,
        values: Any,
        colour: Any = LAW_COLOUR,
        opacity: float = 0.15,
        **looks: Any,
    ) -> None:
        """`values` holds the line, then the low and the high end of its interval."""
        y, low, high = values
        axes.fill_between(x, low, high, color=colour, alpha=opacity, linewidth=0)
        axes.plot(x, y, color=colour, **looks)
        self.record(axes, series, x=x, y=y, low=low, high=high)

    def shades(self, axes: Axes, values: Any, label: str) -> Callable[[Any], Any]:
        """Gives a value's colour, on a scale over these values that is drawn beside the panel."""
        scale = ScalarMappable(LogNorm(np.min(values) / 1.01, np.max(values) * 1.01), _SHADES)
        bar = self.figure.colorbar(scale, ax=axes, label=label, aspect=30)
        bar.outline.set_visible(False)
        if len(levels := np.unique(values)) <= 10 and "FLOPs" in label:
            bar.set_ticks(levels.tolist(), labels=[tick_text(level, label) for level in levels])
            bar.minorticks_off()
        return scale.to_rgba

    def save(self, folder: str) -> bytes:
        """Writes the figure in each format, and its numbers. Returns the SVG."""
        for axes in self.figure.axes:
            for axis in (axes.xaxis, axes.yaxis):
                if axis.get_scale() == "log" and not isinstance(axis.get_major_locator(), ticker.FixedLocator):
                    _label_ticks(axis, axis.get_label_text())
        for suffix, metadata in _FORMATS.items():
            buffer = io.BytesIO()
            self.figure.savefig(buffer, format=suffix, metadata=metadata)
            self.figure.set_layout_engine("none")  # laying out once is enough, and it is the slow part
            storage.write_bytes(storage.join(folder, f"{self.name}.{suffix}"), buffer.getvalue())
        write_csv(storage.join(folder, f"{self.name}.csv"), pd.concat(self._series))
        return buffer.getvalue()

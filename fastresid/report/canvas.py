"""The class of every figure. It needs Matplotlib, so only `style.grid` imports it, when it is called."""

from typing import Any

from matplotlib.category import StrCategoryFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import FixedFormatter, FuncFormatter


class PlainTextFigure(Figure):
    """Keeps named ticks as text. Matplotlib may make their labels anew after `styled` has restored the settings."""

    def draw(self, renderer: Any) -> None:
        for axis in (axis for axes in self.axes for axis in (axes.xaxis, axes.yaxis)):
            if isinstance(axis.get_major_formatter(), FixedFormatter | FuncFormatter | StrCategoryFormatter):
                for tick in axis.get_major_ticks():
                    for label in (tick.label1, tick.label2):
                        label.set(parse_math=False, usetex=False)
        super().draw(renderer)

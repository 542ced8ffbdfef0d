"""How plots look, in the report, in a notebook and on paper.

The settings hold only inside `styled`, so a user's own matplotlib settings are left alone.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
SKY = "#56b4e9"
PINK = "#cc79a7"
INK = "#1d2733"
GREY = "#77808c"
PALE = "#c9cfd6"
_SETTINGS: Any = {
    "font.size": 10,
    "text.parse_math": False,  # a dollar sign in a user's name is a dollar sign
    "svg.fonttype": "none",
    "svg.hashsalt": "fedsim",
    "pdf.fonttype": 42,
    "savefig.dpi": 200,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titley": 1.0,  # a title that is placed by measuring costs time, even an empty one
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.4,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser has the fonts that we lack
        yield


class Plot(Figure):
    """Keeps its style when it is saved, and shows itself in a notebook."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with styled():
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=110)
        return picture.getvalue()


def shorten(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else text[: length - 1] + "…"

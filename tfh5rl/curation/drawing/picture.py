"""The figure class of all drawings."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from tfh5rl.rollouts.summary import format_cell

LITERAL_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}
"""The options for text from a file, which Matplotlib must not typeset."""


class Picture(Figure):
    """A Matplotlib figure that needs no display, stays out of `pyplot`'s state, and shows itself in a notebook."""

    def __init__(self, title: str, width: float, height: float):
        super().__init__((width, height), dpi=100, layout="constrained")
        self.agg = FigureCanvasAgg(self)
        self.suptitle(format_cell(title), **LITERAL_TEXT_OPTIONS)

    def png(self) -> bytes:
        """Return the figure as the bytes of a PNG file."""
        with io.BytesIO() as file, ignore_missing_glyphs():
            self.savefig(file, format="png")
            return file.getvalue()

    _repr_png_ = png


@contextlib.contextmanager
def ignore_missing_glyphs() -> Iterator[None]:
    """Suppress the warning for each glyph that the font lacks. The box drawn in its place shows the same."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield

"""The `Chart` and `Gallery` types, and the Matplotlib style that all charts share.

The same figure is used in the HTML report, in notebooks and in papers.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Five colours of the Okabe-Ito palette, and three darker ones. Every pair differs under the three
# types of dichromacy, also with the lighter blue that replaces the first in the dark theme.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#8f20f0", "#b40078", "#755a18")
TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1f2933", "#616e7c", "#e4e7eb"
TEXT_ON_LIGHT, TEXT_ON_DARK = "#111111", "#fefefe"  # on shaded cells; the same in every theme

# Set to None on saving, so that the same runs give byte-identical files.
OMITTED_METADATA = {"svg": ["Creator", "Date", "Format", "Type"], "pdf": ["CreationDate"]}

RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "reglab",  # deterministic element IDs
    "text.color": TEXT_COLOR,
    "text.parse_math": False,  # a `$` in a name is literal
    "text.usetex": False,
    "font.family": "DejaVu Sans",
    "font.size": 9,
    "savefig.bbox": "standard",
    "axes.edgecolor": MUTED_COLOR,
    "axes.labelcolor": TEXT_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": GRID_COLOR,
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "ytick.left": False,
    "lines.markersize": 5,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0,
    "legend.labelspacing": 0.4,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.5,
}


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Apply `RC_PARAMS`, and ignore missing glyphs: a browser renders SVG text in its own fonts."""
    with rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class NotebookFigure(Figure):
    """A figure that displays in a notebook. A plain `Figure` does so only after pyplot is used."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Save with TrueType fonts in a PDF, because publishers reject the default, Type 3."""
        with rc_context({"pdf.fonttype": 42}):
            super().savefig(*args, **kwargs)

    def to_bytes(self, file_format: str) -> bytes:
        """Render the figure reproducibly as `svg`, `pdf` or `png`.

        PDF and PNG embed their glyphs, so a missing one causes a warning.
        """
        is_svg = file_format == "svg"
        metadata = dict.fromkeys(OMITTED_METADATA.get(file_format, []))
        buffer = io.BytesIO()
        with use_chart_style() if is_svg else rc_context(RC_PARAMS):
            self.savefig(buffer, format=file_format, metadata=metadata, dpi=72 if is_svg else 300)
        return buffer.getvalue()

    def _repr_svg_(self) -> str:
        return self.to_bytes("svg").decode()


@dataclass(frozen=True)
class Chart:
    """One figure of the report.

    Attributes:
        axes: The figure's only axes, from `create_axes`.
        caption: The text shown below the figure on the page.
        name: The text from which the file name is derived. Defaults to the title.
    """

    axes: Axes
    caption: str = ""
    name: str = ""

    @property
    def figure(self) -> NotebookFigure:
        return cast(NotebookFigure, self.axes.figure)

    @property
    def title(self) -> str:
        return str(self.figure.get_label())


@dataclass(frozen=True)
class Gallery:
    """A section of the page: a heading, an introductory paragraph and charts."""

    title: str
    introduction: str
    charts: list[Chart]

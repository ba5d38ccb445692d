"""Rendering a `Table` as Markdown or LaTeX."""

import re
import textwrap
from collections.abc import Sequence

from reglab.report.text_tables import Table

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"${character}$" for character in "<>|"},
    **{character: f"{{{character}}}" for character in "[]*"},  # or they are arguments of a `\\`
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "–": "--",
    "²": r"$^2$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    '"': "{''}",
}
# In points, in the article class, which is as narrow as the common paper styles.
LINE_WIDTH, MAX_LABEL_WIDTH, MIN_LABEL_WIDTH = 345, 150, 69
SCRIPT_COLUMN_GAP, SMALL_COLUMN_GAP = 5, 12
SMALL_FONT_SCALE = 1.2  # `\small` relative to `\scriptsize`
HEADING_WIDTH = 12  # in characters; a longer heading is set on several lines


def render_markdown_table(table: Table) -> str:
    """Return a pipe table and its caption."""
    header, *rows = [list(map(_escape_markdown_line, row)) for row in (table.header, *table.rows)]
    for row, column in table.bold_cells:
        rows[row][column] = f"**{rows[row][column]}**"
    alignments = ["---", *["---:"] * (len(header) - 1)]
    lines = [f"| {' | '.join(row)} |" for row in (header, alignments, *rows)]
    return "\n".join([*lines, "", _escape_markdown_line(table.caption)])


def escape_markdown(text: str) -> str:
    """Escape the special characters of Markdown, keeping the line breaks."""
    return "\n".join(map(_escape_markdown_line, text.splitlines()))


def _escape_markdown_line(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def render_latex_table(table: Table) -> str:
    """Return a `table` environment that fits the page width. It needs the booktabs package.

    Columns that do not fit continue in a further `tabular`, below the first.
    """
    labels, *columns = zip(table.header, *table.rows, strict=True)
    widths = [max(map(_estimate_width, labels))]
    for heading, *cells in columns:
        lines = [*_wrap_text(heading), *(line for cell in cells for line in _wrap_cell(cell))]
        widths.append(max(map(_estimate_width, lines)))
    is_wide = SMALL_FONT_SCALE * sum(widths) + SMALL_COLUMN_GAP * len(columns) > LINE_WIDTH
    overflows = sum(widths) + SCRIPT_COLUMN_GAP * len(columns) > LINE_WIDTH
    wraps_labels = widths[0] > (MIN_LABEL_WIDTH if overflows else MAX_LABEL_WIDTH)
    if wraps_labels:
        free_width = LINE_WIDTH - sum(widths[1:]) - SCRIPT_COLUMN_GAP * len(columns)
        widths[0] = min(max(int(free_width), MIN_LABEL_WIDTH), MAX_LABEL_WIDTH)
        is_wide = True
    label_width = widths[0] if wraps_labels else None
    blocks = [[0, 1]]
    for column in range(2, len(widths)):
        if (
            sum(widths[index] + SCRIPT_COLUMN_GAP for index in blocks[-1]) + widths[column]
            > LINE_WIDTH
        ):
            blocks.append([0])
        blocks[-1].append(column)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape_latex(table.caption)}}}",
        rf"\label{{tab:{re.sub(r'[^A-Za-z0-9-]', '-', table.name)}}}",
        r"\smallskip",
        r"\scriptsize\setlength{\tabcolsep}{2.5pt}" if is_wide else r"\small",
        "\n\\par\\medskip\n".join(_render_tabular(table, block, label_width) for block in blocks),
    ]
    return "\n".join([*lines, r"\end{table}"])


def _render_tabular(table: Table, columns: Sequence[int], label_width: float | None) -> str:
    """Render `columns` of `table`. Labels wrap at `label_width` points, unless that is None."""

    def format_row(row: Sequence[str], index: int | None = None) -> str:
        wrap = _wrap_text if index is None else _wrap_cell
        cells = [_escape_latex(row[0]), *(_stack_lines(wrap(row[i])) for i in columns[1:])]
        if label_width:  # allow a break after punctuation, but not inside a number
            cells[0] = re.sub(r"(?<=[=,_.])(?=[^\d]|(?<!\.)\d)", r"\\allowbreak{}", cells[0])
        cells = [
            rf"\textbf{{{cell}}}" if (index, column) in table.bold_cells else cell
            for column, cell in zip(columns, cells, strict=True)
        ]
        return (r"\raggedright " if label_width else "") + " & ".join(cells) + r" \\"

    rows = [format_row(row, index) for index, row in enumerate(table.rows)]
    if table.footer_length:
        rows.insert(-table.footer_length, r"\midrule")
    alignments = (f"p{{{label_width}pt}}" if label_width else "l") + "r" * (len(columns) - 1)
    lines = [rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}", r"\toprule", format_row(table.header)]
    return "\n".join([*lines, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _estimate_width(text: str) -> float:
    """Return about how many points `text` takes in `\\scriptsize`, if part of it is bold."""
    return sum(2.6 if c in " .,ijlt()" else 6.3 if c in "±+-=mwMW%" else 4.3 for c in text)


def _wrap_text(text: str) -> list[str]:
    return textwrap.wrap(text, HEADING_WIDTH, break_long_words=False) or [""]


def _wrap_cell(cell: str) -> list[str]:
    """A number stays on one line with its interval. Overrides take a line each."""
    return cell.split() if "=" in cell else [cell.replace(" ± ", "±")]


def _stack_lines(lines: Sequence[str]) -> str:
    text = r"\\".join(map(_escape_latex, lines))
    return rf"\shortstack[r]{{{text}}}" if len(lines) > 1 else text


def _escape_latex(text: str) -> str:
    """Characters that pdfLaTeX rejects without extra packages are written as code points."""
    text = " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))
    text = re.sub(r"^-(?=\d)", "$-$", text)
    return re.sub(r"[^\x00-\x7fÀ-Ïà-ïÑ-Öñ-öÙ-Ýù-ýßØø]", lambda m: f"U+{ord(m[0]):04X}", text)

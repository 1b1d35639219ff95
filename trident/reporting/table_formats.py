"""Markdown, CSV and LaTeX writers for a table. Each escapes labels and setting values."""

import csv
import html
import io
import re
from collections.abc import Sequence
from itertools import groupby

from trident.reporting.tables import Cell, Table
from trident.results.scores import Difference, MeanAndStd, normalize_whitespace

_GREEK_LETTERS = {"Δ": "Delta", "α": "alpha", "γ": "gamma", "δ": "delta"}
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*`"}  # special after \\, ! or ?
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "“": "``",
        "”": "''",
        "±": r"$\pm$",
        "−": "$-$",
        "×": r"$\times$",
        "…": r"\dots{}",
    }
    | {letter: rf"$\{name}$" for letter, name in _GREEK_LETTERS.items()}
)
# Inline markup anywhere, and the marker of a heading or a list item at the start.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]|~$]|\A[#+-]")
_ORDERED_LIST_MARKER = re.compile(r"\A(\d+)([.)] )")
# Programs read the CSV files by column name, so these do not follow the displayed headers.
_CSV_COLUMN_NAMES = {"Pair type": "Kind", "Prediction": "Answer", "Errors": "Mistakes"}


def format_cell(cell: Cell) -> str:
    if cell is None:
        return ""
    return f"{cell:.3g}" if isinstance(cell, float) else normalize_whitespace(str(cell))


def find_text_columns(table: Table) -> list[bool]:
    """Return, for each column, whether it holds text and is therefore left-aligned."""
    return [
        all(isinstance(cell, str | None) for cell in column)
        for column in zip(table.header, *table.rows, strict=True)
    ]


def list_group_spans(table: Table) -> list[tuple[str, int]]:
    """Return each column group's title and width, without the column of section headings."""
    groups = groupby(table.column_groups[table.has_sections :])
    return [(title, len(list(columns))) for title, columns in groups]


def list_sections(table: Table) -> list[tuple[Cell, list[list[Cell]]]]:
    """Return each section's heading, if any, and its rows without the heading's cell."""
    if not table.has_sections:
        return [(None, table.rows)]
    sections = groupby(table.rows, key=lambda row: row[0])
    return [(heading, [row[1:] for row in rows]) for heading, rows in sections]


def escape_markdown(text: str) -> str:
    """Return `text` as one line of Markdown that renders literally."""
    line = html.escape(normalize_whitespace(text), quote=False)
    return _ORDERED_LIST_MARKER.sub(r"\1\\\2", _MARKDOWN_SYNTAX.sub(r"\\\g<0>", line))


def to_markdown(table: Table) -> str:
    def format_row(cells: Sequence[Cell]) -> str:
        # Numbers hold no user text, and an interval's brackets are more readable unescaped.
        texts = (escape_markdown(c) if isinstance(c, str) else format_cell(c) for c in cells)
        return f"| {' | '.join(texts)} |"

    alignments = ("---" if is_text else "---:" for is_text in find_text_columns(table))
    lines = [format_row(table.full_header), f"| {' | '.join(alignments)} |"]
    lines += [*map(format_row, table.rows), "", escape_markdown(table.caption)]
    names = dict.fromkeys(str(row[table.has_sections]) for row in table.rows)
    if legend := [f"{n}: {table.descriptions[n]}" for n in names if table.descriptions.get(n)]:
        lines += ["", *(f"- {escape_markdown(line)}" for line in legend)]
    return "\n".join(lines) + "\n"


def to_latex(table: Table) -> str:
    def format_latex(cell: Cell) -> str:
        text = format_cell(cell).translate(_LATEX_ESCAPES)
        if table.column_groups and isinstance(cell, MeanAndStd) and cell.std is not None:
            return text.replace(r" $\pm$ ", r"{\tiny$\pm$") + "}"  # such a table is wide
        return text

    def format_row(cells: Sequence[Cell]) -> str:
        return " & ".join(map(format_latex, cells)) + r" \\"

    is_text = find_text_columns(table)[table.has_sections :]
    number_alignment = "l" if table.has_sections and table.column_groups else "r"  # ± may follow
    lines = [
        r"% Needs \usepackage{booktabs}. With graphicx too, a wide table shrinks to fit.",
        r"\begin{table*}",
        r"\centering\small" + r"\setlength{\tabcolsep}{3pt}" * bool(table.column_groups),
        r"\providecommand{\resizebox}[3]{#3}",
        rf"\caption{{{format_latex(table.caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join('l' if text else number_alignment for text in is_text)}}}",
        r"\toprule",
    ]
    if spans := list_group_spans(table):
        titles, rules, end = [], "", 0
        for title, width in spans:
            titles.append(rf"\multicolumn{{{width}}}{{c}}{{{format_latex(title)}}}")
            rules += rf"\cmidrule(lr){{{end + 1}-{end + width}}}" * bool(title)
            end += width
        lines += [" & ".join(titles) + r" \\", rules]
    lines.append(format_row(table.header[table.has_sections :]))
    for heading, rows in list_sections(table):
        lines.append(r"\midrule")
        if heading:
            lines.append(
                rf"\multicolumn{{{len(is_text)}}}{{l}}{{\emph{{{format_latex(heading)}}}}} \\"
            )
        lines += map(format_row, rows)
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table*}"]) + "\n"


def to_csv(table: Table) -> str:
    """Return CSV with one number in each field, so that a spreadsheet can compute with it."""
    titles = [
        _CSV_COLUMN_NAMES.get(title, title).replace("Δ", "Delta") for title in table.full_header
    ]
    titles += table.csv_columns
    extra_cells = zip(*table.csv_columns.values(), strict=True)
    cells = [[*row, *next(extra_cells, [None] * len(table.csv_columns))] for row in table.rows]
    rows = [
        {
            _escape_formula(title) + suffix: value
            for title, cell in zip(titles, row, strict=True)
            for suffix, value in _split_cell(cell).items()
        }
        for row in cells
    ]
    longest_first = sorted(rows, key=len, reverse=True)  # the longest row orders the columns
    output = io.StringIO()
    writer = csv.DictWriter(output, list(dict.fromkeys(k for row in longest_first for k in row)))
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def _split_cell(cell: Cell) -> dict[str, Cell]:
    """Return the CSV fields of `cell`, by the suffix of their column names."""
    if isinstance(cell, MeanAndStd):
        fractions = {"": cell.mean, " deviation": cell.std}
    elif isinstance(cell, Difference):
        low, high = cell.interval or (None, None)
        fractions = {"": cell.mean, " low": low, " high": high}
    else:
        return {"": _escape_formula(cell) if isinstance(cell, str) else cell}
    return {key: round(100 * value, 3) for key, value in fractions.items() if value is not None}


def _escape_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

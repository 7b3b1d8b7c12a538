"""Tables of mIoU: one for each setup and class order, and one over a setup's orders.

They are exported as CSV, Markdown and LaTeX, with a user's text escaped in each.
"""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from foreseg.engine.metrics import Spread, percent
from foreseg.model.card import escaped
from foreseg.runtime.console import printable
from foreseg.runtime.grouping import grouped
from foreseg.studies.reports import paper
from foreseg.studies.reports.runs import ReportedRun, runs_by, setup_title
from foreseg.studies.results import (
    MIOU_KEYS,
    RunAverage,
    convergence_notes,
    miou_columns,
    summary_columns,
)

_LATEX = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # they would extend a row's \\
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class ScoreRow:
    method: str
    average: RunAverage
    competes: bool
    """False for joint training, which is the upper bound."""
    paper: dict[str, Spread] | None = None
    erratum: str = ""
    """What does not add up in the paper's row."""


@dataclass(frozen=True)
class ScoreTable:
    setup: str
    order: str
    over: str
    """What the rows are averaged over: "seeds" or "orders"."""
    columns: dict[str, str]
    """The heading of each mIoU, by its key."""
    rows: list[ScoreRow]
    notes: list[str]

    @property
    def title(self) -> str:
        if self.over == "orders":
            return f"Setup {self.setup}, over class orders"
        return setup_title(self.setup, self.order)

    @property
    def header(self) -> list[str]:
        """The headings of the measured columns. `paper_header` follows them."""
        return ["method", *self.columns.values(), self.over, "seconds"]

    @property
    def paper_header(self) -> list[str]:
        return list(MIOU_KEYS) if any(row.paper for row in self.rows) else []

    def cells(self, row: ScoreRow) -> list[tuple[str, bool]]:
        """The text of each cell of `row`, and whether it is the best of several in its column."""
        rivals = [other.average for other in self.rows if other.competes]
        cells = [(row.average.marked(row.method), False)]
        for key, miou in row.average.miou.items():
            means = [mean for rival in rivals if (mean := rival.miou[key].mean) is not None]
            best = min if key == "forgetting" else max
            is_best = row.competes and len(means) > 1 and percent(miou.mean) == percent(best(means))
            cells.append((str(miou), is_best))
        cells += [(str(row.average.count), False), (f"{row.average.seconds:.0f}", False)]
        return cells + [(str(row.paper[k]) if row.paper else "", False) for k in self.paper_header]


def score_tables(runs: Sequence[ReportedRun]) -> list[ScoreTable]:
    tables, results = [], [run.result for run in runs]
    columns = miou_columns(results[0]["protocol"]["layout"]) | summary_columns(results)
    # Jobs finish in any order, and every table should list the methods alike.
    by_method = [run for own in runs_by("method", runs).values() for run in own]
    for of_setup in runs_by("setup", by_method).values():
        orders = [_over_seeds(own, columns) for own in runs_by("order", of_setup).values()]
        tables += [*orders, _over_orders(orders)] if len(orders) > 1 else orders
    return tables


def _over_seeds(runs: Sequence[ReportedRun], columns: dict[str, str]) -> ScoreTable:
    first = runs[0].result
    layout = first["protocol"]["layout"]
    rows, departures = [], dict[str, list[str]]()
    for seeds in runs_by("method", runs).values():
        run, average = seeds[0], RunAverage([seed.result for seed in seeds], columns)
        published, erratum = paper.published_miou(run)
        rows.append(ScoreRow(run.label, average, not run.is_joint, published, erratum))
        if published and (changes := paper.departures(run)):
            departures.setdefault(", ".join(changes), []).append(run.label)
    notes = convergence_notes(run.result for run in runs)
    notes += [
        f"The network or schedule of {', '.join(labels)} is not the paper's: {changes}."
        for changes, labels in departures.items()
    ]
    notes += [
        f"The paper's row for {r.method} is as printed: {r.erratum}." for r in rows if r.erratum
    ]
    if layout == "ade20k" and any(row.paper for row in rows):
        notes.append("The paper does not say whether its means are over 150 classes or 151.")
    return ScoreTable(first["setup"], first["order"], "seeds", columns, rows, notes)


def _over_orders(tables: Sequence[ScoreTable]) -> ScoreTable:
    """Each order counts once, however many seeds it has."""
    columns, rows = tables[0].columns, []
    every_row = (row for table in tables for row in table.rows)
    for method, orders in grouped(every_row, lambda row: row.method).items():
        average = RunAverage([order.average.means for order in orders], columns)
        rows.append(ScoreRow(method, average, orders[0].competes))
    short = ", ".join(row.method for row in rows if row.average.count < len(tables))
    notes = [f"These lack an order, so their means do not compare: {short}."] if short else []
    return ScoreTable(tables[0].setup, "all", "orders", columns, rows, notes)


def as_csv(tables: Sequence[ScoreTable]) -> str:
    """One line for each row of each table, with its figures as numbers."""
    lines = []
    for table in tables:
        for row in table.rows:
            line: dict[str, object] = {"method": row.method, "setup": table.setup}
            line |= {"order": table.order, "spread_over": table.over, "count": row.average.count}
            for key, miou in row.average.miou.items():
                line |= {key: _rounded(miou.mean), f"{key}_sd": _rounded(miou.deviation)}
            line |= {"seconds": round(row.average.seconds), "converged": row.average.converged}
            if any(table.paper_header for table in tables):
                for key, miou in (row.paper or dict.fromkeys(MIOU_KEYS, Spread(None))).items():
                    line |= {f"paper_{key}": miou.mean, f"paper_{key}_sd": miou.deviation}
                line["paper_note"] = row.erratum
            lines.append({name: _escape_formula(value) for name, value in line.items()})
    file = io.StringIO()
    writer = csv.DictWriter(file, lines[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return file.getvalue()


def as_markdown(tables: Sequence[ScoreTable], caption: str) -> str:
    parts = [escaped(caption)]
    for table in tables:
        header = [*table.header, *(f"paper: {name}" for name in table.paper_header)]
        rows = [
            [f"**{text}**" if best else escaped(text) for text, best in table.cells(row)]
            for row in table.rows
        ]
        grid = tabulate(
            rows, header, "pipe", stralign="right", colalign=["left"], disable_numparse=True
        )
        parts += [f"### {escaped(table.title)}", grid, *map(escaped, table.notes)]
    return "\n\n".join(parts) + "\n"


def as_latex(tables: Sequence[ScoreTable], caption: str) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for table in tables:
        ours, theirs = len(table.header), len(table.paper_header)
        lines += [
            r"\begin{table*}",
            r"\centering\small\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{_latex(' '.join([f'{table.title}.', caption, *table.notes]))}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # shrink to fit
            rf"\begin{{tabular}}{{l{'r' * (ours - 1 + theirs)}}}",
            r"\toprule",
        ]
        if theirs:
            lines += [
                rf"& \multicolumn{{{ours - 1}}}{{c}}{{measured here}} "
                rf"& \multicolumn{{{theirs}}}{{c}}{{printed in the paper}} \\",
                rf"\cmidrule(lr){{2-{ours}}} \cmidrule(l){{{ours + 1}-{ours + theirs}}}",
            ]
        lines += [line([*table.header, *table.paper_header]), r"\midrule"]
        for cells in map(table.cells, table.rows):
            texts = [rf"\textbf{{{_latex(t)}}}" if best else _latex(t) for t, best in cells]
            lines.append(line(texts))
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table*}", ""]
    return "\n".join(lines)


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def _escape_formula(value: object) -> object:
    """Quote text that a spreadsheet would run as a formula, even after spaces or a semicolon."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|;)(?=\s*[=+@-])", r"\1'", _one_line(value))


def _latex(text: str) -> str:
    return _one_line(text).translate(str.maketrans(_LATEX))

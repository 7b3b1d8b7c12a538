"""The commands that compare methods."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from foreseg.cli import options
from foreseg.cli.forwarding import forwarded
from foreseg.cli.options import training

app = Typer()


@app.command()
@forwarded()
def demo(
    out: options.OUT_FOLDER = Path("demo"), seed: options.SEED = None, device: options.DEVICE = None
) -> None:
    """On generated scenes, add a class from one image and compare three methods, in a page."""


@app.command()
@forwarded()
def benchmark(
    data: options.DATA,
    out: options.OUT_FOLDER,
    setup: Annotated[
        str | None, Option(help="Classes in the first and each later step, such as 15-5,15-1.")
    ] = None,
    study: Annotated[
        str | None,
        Option(
            help="A study file, or table1, table2, table3, figure2, figure8, "
            "voc-5-3, voc-2-2 or ade-100-5."
        ),
    ] = None,
    seeds: Annotated[int | None, Option(help="Repeat each run with this many seeds.")] = None,
    order: Annotated[
        list[str] | None,
        Option(help="A class order: names or ids, shuffled1 and so on, or VOC's a-e. May repeat."),
    ] = None,
    disjoint: Annotated[
        bool | None, Option("--disjoint", help="Keep images of future classes out of each step.")
    ] = None,
    holdout: Annotated[
        bool | None, Option("--holdout", help="Evaluate on 20% of train, for tuning.")
    ] = None,
    scored: Annotated[
        Literal["last", "step", "epoch"] | None, Option(help="When to evaluate. Default: step.")
    ] = None,
    report: Annotated[
        bool | None, Option("--report/--no-report", help="End by writing the report.")
    ] = None,
    job: Annotated[str | None, Option(help="Do only a share of the runs, such as 2/4.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the work that is left, and its time.")
    ] = False,
    old_classes: options.OLD_CLASSES = None,
    method: Annotated[
        str | None,
        training("The methods to compare, such as prelearn:init=mib,plop,mine.py,joint."),
    ] = None,
    preset: options.PRESET = None,
    backbone: options.BACKBONE = None,
    weights: options.WEIGHTS = None,
    epochs: options.EPOCHS = None,
    memory: options.MEMORY = None,
    seed: options.SEED = None,
    config: options.CONFIG = None,
    assignments: options.SET = None,
    device: options.DEVICE = None,
) -> None:
    """Compare methods under the class-incremental protocol, on fully labelled data."""


@app.command()
@forwarded()
def report(
    folders: Annotated[
        list[Path], Argument(help="A study, the parts of one, or a model.", metavar="DIR...")
    ],
    out: Annotated[
        Path | None, Option(help="An HTML file or a folder. Default: report.html in the study.")
    ] = None,
    data: Annotated[
        Path | None, Option(help="A study's data if it has moved, or data to evaluate a model on.")
    ] = None,
    setup: Annotated[
        str | None, Option(help="The setup whose models are analysed. Default: the first.")
    ] = None,
    images: Annotated[int, Option(help="Run each model on this many images; 0 for none.")] = 60,
    device: options.DEVICE = None,
    overwrite: options.OVERWRITE = False,
) -> None:
    """Write one HTML page about a study or a model, and its tables as CSV, Markdown and LaTeX."""

"""`demo` and `benchmark`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option, Typer

import foreseg
from foreseg.cli.options import (
    Backbone,
    Config,
    Data,
    Device,
    Epochs,
    Memory,
    OldClasses,
    OutFolder,
    Preset,
    Seed,
    Set,
    Weights,
    given_settings,
    training_option,
)

app = Typer()


@app.command()
def demo(out: OutFolder = Path("demo"), device: Device = None) -> None:
    """Run three methods on generated scenes, with no download, and write a page about them."""
    foreseg.demo(out, device=device)


@app.command()
def benchmark(
    context: Context,
    data: Data,
    out: OutFolder,
    setup: Annotated[
        str | None, Option(help="Classes at first and per later step, such as 15-5,15-1.")
    ] = None,
    study: Annotated[
        str | None, Option(help="A study file, or table1, table2, table3, figure2 or figure8.")
    ] = None,
    seeds: Annotated[int | None, Option(help="Repeat each run with this many seeds.")] = None,
    order: Annotated[
        list[str] | None,
        Option(
            help="All classes by name or id; shuffled1 and so on; a,b,c,d,e on VOC. May repeat."
        ),
    ] = None,
    disjoint: Annotated[
        bool | None, Option("--disjoint", help="Keep later classes out of a step.")
    ] = None,
    holdout: Annotated[
        bool | None, Option("--holdout", help="Score on 20% of train, for tuning.")
    ] = None,
    scored: Annotated[
        Literal["last", "step", "epoch"] | None, Option(help="When to score. Default: each step.")
    ] = None,
    report: Annotated[
        bool | None, Option("--report/--no-report", help="End by writing the report.")
    ] = None,
    job: Annotated[str | None, Option(help="Take a share of the runs, such as 2/4.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the work that is left, and its time.")
    ] = False,
    old_classes: OldClasses = None,
    method: Annotated[
        str | None, training_option("Such as prelearn,prelearn:init=mib,plop,mine.py,joint.")
    ] = None,
    preset: Preset = None,
    backbone: Backbone = None,
    weights: Weights = None,
    epochs: Epochs = None,
    memory: Memory = None,
    seed: Seed = None,
    config: Config = None,
    assignments: Set = None,
    device: Device = None,
) -> None:
    """Compare methods under the paper's protocol, on fully labelled data."""
    names = "setup", "seeds", "order", "disjoint", "holdout", "scored", "report"
    design = {
        name: context.params[name] for name in names if context.params[name] not in (None, ())
    }
    foreseg.benchmark(
        data,
        out,
        study=study,
        job=job,
        dry_run=dry_run,
        config=config,
        device=device,
        **design | given_settings(context),
    )

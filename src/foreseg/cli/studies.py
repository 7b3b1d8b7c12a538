"""`demo` and `benchmark`."""

from pathlib import Path
from typing import Annotated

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
    setup: Annotated[str, Option(help="Classes at first and per later step, such as 15-5,15-1.")],
    out: OutFolder,
    seeds: Annotated[int, Option(help="Repeat each run with this many seeds.")] = 1,
    disjoint: Annotated[
        bool, Option("--disjoint", help="Keep later classes out of a step.")
    ] = False,
    order: Annotated[str | None, Option(help="All class names or ids, or a to e on VOC.")] = None,
    holdout: Annotated[
        bool, Option("--holdout", help="Score on 20% of train, for tuning.")
    ] = False,
    old_classes: OldClasses = None,
    method: Annotated[
        str | None, training_option("Such as prelearn,prelearn:init=mib,joint.")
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
    foreseg.benchmark(
        data,
        out,
        setup=setup,
        seeds=seeds,
        disjoint=disjoint,
        order=order,
        holdout=holdout,
        config=config,
        device=device,
        **given_settings(context),
    )

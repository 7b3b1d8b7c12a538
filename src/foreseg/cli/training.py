"""`train` and `add`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

import foreseg
from foreseg.cli.options import (
    Backbone,
    Carved,
    Config,
    Data,
    Device,
    Epochs,
    Learned,
    MaxDrop,
    Memory,
    Method,
    ModelFolder,
    NewModel,
    OldClasses,
    Overwrite,
    Preset,
    Seed,
    Set,
    Weights,
    given_settings,
)

app = Typer()


@app.command()
def train(
    context: Context,
    data: Data,
    out: NewModel,
    classes: Learned = None,
    method: Method = None,
    preset: Preset = None,
    backbone: Backbone = None,
    weights: Weights = None,
    epochs: Epochs = None,
    memory: Memory = None,
    seed: Seed = None,
    config: Config = None,
    assignments: Set = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a first model. Labelled classes outside --classes count as background."""
    settings = given_settings(context)
    foreseg.train(
        data, out, classes=classes, config=config, device=device, overwrite=overwrite, **settings
    )


@app.command()
def add(
    context: Context,
    model: ModelFolder,
    data: Data,
    out: NewModel,
    classes: Learned = None,
    from_clusters: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=3,17",
            help="Make a class of clusters, with DATA the folder that discover wrote. May repeat.",
        ),
    ] = None,
    carved: Carved = None,
    test: Annotated[
        Path | None, Option(help="Review on this data. Default: DATA's val split.")
    ] = None,
    max_drop: MaxDrop = None,
    old_classes: OldClasses = None,
    method: Method = None,
    preset: Preset = None,
    backbone: Backbone = None,
    weights: Weights = None,
    epochs: Epochs = None,
    memory: Memory = None,
    seed: Seed = None,
    config: Config = None,
    assignments: Set = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Teach a model new classes, without its old data. Its own method and settings carry on."""
    foreseg.add(
        model,
        data,
        out,
        classes=classes,
        from_clusters=from_clusters or None,
        carved=dict(pair.partition("=")[::2] for pair in carved or []),
        test=test,
        max_drop=max_drop,
        config=config,
        device=device,
        overwrite=overwrite,
        **given_settings(context),
    )

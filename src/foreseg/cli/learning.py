"""The commands that make a model and judge it."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

from foreseg.cli import options
from foreseg.cli.forwarding import forwarded, parse_groups, parse_names
from foreseg.cli.options import training

app = Typer()

ALLOW_REJECTED = Annotated[
    bool, Option("--allow-rejected", help="Build on MODEL even if a gate rejected it.")
]
VERDICT = Annotated[Path | None, Option(help="Also write the verdict to this JSON file.")]


@app.command()
@forwarded()
def train(
    data: options.DATA,
    out: options.OUT_MODEL,
    classes: options.CLASSES = None,
    method: Annotated[
        str | None,
        training("closed-form (the default), prelearn, mib and others, or a .py file of your own."),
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
    overwrite: options.OVERWRITE = False,
) -> None:
    """Train a first model. Labelled classes outside --classes count as background."""


@app.command()
@forwarded(carved=parse_names)
def add(
    model: options.MODEL,
    data: options.DATA,
    out: options.OUT_MODEL,
    classes: Annotated[
        str | None,
        Option(
            help="The classes to learn, such as cat,dog. Default: all. For an old class that no "
            "image shows, the images are hard negatives, and need no labels."
        ),
    ] = None,
    from_clusters: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=3,17",
            help="Make a class of clusters, with DATA the folder that discover wrote. May repeat.",
        ),
    ] = None,
    carved: Annotated[
        list[str] | None,
        Option(metavar="NEW=OLD", help="NEW is cut out of the class OLD on purpose. May repeat."),
    ] = None,
    test: Annotated[
        Path | None,
        Option(help="Labelled data to compare the two models on: its val or test split, or all."),
    ] = None,
    max_drop: Annotated[
        float | None, Option(help="Reject the model if an old class drops by more points.")
    ] = None,
    min_iou: Annotated[
        float | None, Option(help="Reject the model if a new class has a lower IoU.")
    ] = None,
    allow_rejected: ALLOW_REJECTED = False,
    json: VERDICT = None,
    old_classes: options.OLD_CLASSES = None,
    method: Annotated[
        str | None, training("A method's name, or a .py file of your own. Default: the model's.")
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
    overwrite: options.OVERWRITE = False,
) -> None:
    """Add classes to a model, without its old data. Its own method and settings carry on."""


@app.command()
@forwarded(rename=parse_names, merge=parse_groups)
def edit(
    model: options.MODEL,
    out: options.OUT_MODEL,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a class. May repeat.")
    ] = None,
    merge: Annotated[
        list[str] | None,
        Option(metavar="NEW=A,B", help="Make classes one, with their lowest id. May repeat."),
    ] = None,
    remove: Annotated[
        list[str] | None,
        Option(metavar="CLASS", help="Make a class's pixels background. May repeat."),
    ] = None,
    forget: Annotated[
        list[Path] | None,
        Option(
            metavar="DATA",
            help="closed-form: take out an image, a folder of them or a data set. May repeat.",
        ),
    ] = None,
    device: options.DEVICE = None,
    overwrite: options.OVERWRITE = False,
) -> None:
    """Rename, merge or remove classes, or forget images. Other classes keep their ids."""


@app.command()
@forwarded()
def prepare(
    model: options.MODEL,
    images: options.UNLABELLED,
    out: options.OUT_MODEL,
    max_change: Annotated[
        float, Option(help="Reject the model if a larger percentage of pixels changes class.")
    ] = 3,
    allow_rejected: ALLOW_REJECTED = False,
    json: VERDICT = None,
    method: Annotated[
        str | None, training("prelearn-stats, prelearn or closed-form. Default: by the model.")
    ] = None,
    preset: options.PRESET = None,
    epochs: options.EPOCHS = None,
    seed: options.SEED = None,
    config: options.CONFIG = None,
    assignments: options.SET = None,
    device: options.DEVICE = None,
    overwrite: options.OVERWRITE = False,
) -> None:
    """Prepare a model for future classes, from unlabelled images."""


@app.command()
@forwarded()
def eval(
    model: options.MODEL,
    data: options.DATA,
    split: Annotated[
        Literal["val", "test", "train", "all"] | None,
        Option(
            help="Default: val, or else test, or else all, without the model's training images."
        ),
    ] = None,
    classes: options.CLASS_NAMES = None,
    tile: options.TILE = None,
    scale: options.SCALE = 1.0,
    json: options.JSON = None,
    device: options.DEVICE = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file of --json.")] = False,
) -> None:
    """Evaluate a model on whole images: IoU per class, and mIoU of old, new and all classes."""

"""The commands that use a model as it is."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

import foreseg
from foreseg.cli.options import (
    Data,
    Device,
    Json,
    ModelFolder,
    OutFolder,
    Unnamed,
)

app = Typer()


@app.command()
def predict(
    model: ModelFolder,
    images: Annotated[Path, Argument(help="An image, or a folder of them.")],
    out: OutFolder,
    overlays: Annotated[
        bool, Option("--overlays", help="Also draw the classes in colour.")
    ] = False,
    device: Device = None,
) -> None:
    """Write each image's class ids as a PNG of the same size."""
    foreseg.predict(model, images, out, overlays=overlays, device=device)


@app.command()
def eval(
    model: ModelFolder,
    data: Data,
    split: Annotated[Literal["val", "train", "all"], Option(help="Which images.")] = "val",
    classes: Unnamed = None,
    json: Json = None,
    device: Device = None,
) -> None:
    """Score a model on whole validation images: IoU per class, and old, new and all means."""
    foreseg.eval(model, data, split=split, classes=classes, json=json, device=device)


@app.command()
def export(
    model: ModelFolder, onnx: Annotated[Path, Option(help="The ONNX file to write.")]
) -> None:
    """Write a model as one ONNX file, checked against PyTorch."""
    foreseg.export(model, onnx)

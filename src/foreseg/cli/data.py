"""`check` and `download`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import foreseg
from foreseg.cli.options import (
    Data,
    Json,
    Unnamed,
)

app = Typer()


@app.command()
def check(
    data: Data,
    out: Annotated[Path | None, Option(help="Where to write the sheet of overlays.")] = None,
    json: Json = None,
    classes: Unnamed = None,
) -> None:
    """Show how a data set is read: its layout, its classes, every problem, and overlays."""
    foreseg.check(data, out=out, json=json, classes=classes.split(",") if classes else None)


@app.command()
def download(name: Annotated[str, Argument(help="voc or ade20k.")], folder: Path) -> None:
    """Download one of the paper's data sets and lay it out in FOLDER."""
    foreseg.download(name, folder)

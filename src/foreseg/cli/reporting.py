"""`report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import foreseg
from foreseg.cli.options import Device

app = Typer()


@app.command()
def report(
    folders: Annotated[
        list[Path], Argument(help="A study, the parts of one, or a model.", metavar="DIR...")
    ],
    out: Annotated[
        Path | None, Option(help="An HTML file or a folder. Default: report.html in the study.")
    ] = None,
    data: Annotated[
        Path | None, Option(help="A study's data if it has moved, or data to score a model on.")
    ] = None,
    setup: Annotated[
        str | None, Option(help="The setup whose models are looked into. Default: the first.")
    ] = None,
    images: Annotated[
        int, Option(help="Run each model on this many test images; 0 for none.")
    ] = 60,
    device: Device = None,
) -> None:
    """Write one HTML page about a study or a model, and its tables as CSV, Markdown and LaTeX."""
    foreseg.report(folders, out, data=data, setup=setup, images=images, device=device)

"""`discover`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import foreseg
from foreseg.cli.options import Device, ModelFolder, OutFolder

app = Typer()


@app.command()
def discover(
    model: ModelFolder,
    images: Annotated[Path, Argument(help="A folder of images. They need no labels.")],
    out: OutFolder,
    clusters: Annotated[int, Option(help="At most this many. More are smaller and purer.")] = 100,
    seed: Annotated[int, Option(help="Another seed gives other clusters.")] = 0,
    device: Device = None,
) -> None:
    """Show the things that a model has found but cannot name, as clusters to make classes of."""
    foreseg.discover(model, images, out, clusters=clusters, seed=seed, device=device)

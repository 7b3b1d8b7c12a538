"""The commands that run, convert and inspect models and data."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from foreseg.cli import options
from foreseg.cli.forwarding import forwarded, parse_values
from foreseg.cli.options import in_panel

app = Typer()


@app.command()
@forwarded()
def predict(
    model: options.MODEL,
    images: Annotated[Path, Argument(help="An image, or a folder of them.")],
    out: options.OUT_FOLDER,
    overlays: Annotated[
        bool, Option("--overlays", help="Also draw the classes on each image, with a legend.")
    ] = False,
    confidence: Annotated[
        bool, Option("--confidence", help="Also write each pixel's probability, from 0 to 255.")
    ] = False,
    tile: options.TILE = None,
    scale: options.SCALE = 1.0,
    value_range: Annotated[
        str | None,
        Option(
            metavar="LOW,HIGH",
            help="The values of black and white in deep images. Default: the model's.",
        ),
    ] = None,
    overwrite: options.OVERWRITE = False,
    device: options.DEVICE = None,
) -> None:
    """Write each image's class ids as a PNG of the same size."""


@app.command()
@forwarded()
def export(
    model: options.MODEL,
    onnx: Annotated[Path | None, Option(help="Write this ONNX file.")] = None,
    confidence: Annotated[
        bool, Option("--confidence", help="Give the ONNX file a second output: probabilities.")
    ] = False,
    share: Annotated[
        Path | None, Option(help="Write this copy of the folder, without images or local paths.")
    ] = None,
    with_memory: Annotated[
        bool, Option("--with-memory", help="Keep the stored exemplar images in the copy.")
    ] = False,
    data: options.EVAL_DATA = None,
    overwrite: options.OVERWRITE = False,
    device: options.DEVICE = None,
) -> None:
    """Write a model as one ONNX file, checked against PyTorch, or as a folder to share."""


@app.command()
@forwarded()
def info(
    model: options.MODEL,
    data: options.EVAL_DATA = None,
    images: Annotated[
        bool, Option("--images", help="Also list the images that went into each step.")
    ] = False,
    json: options.JSON = None,
    device: options.DEVICE = None,
    overwrite: options.OVERWRITE = False,
) -> None:
    """Show a model's classes, training steps and scores."""


@app.command("import")
@forwarded(options=parse_values)
def import_model(
    model: Annotated[
        str, Argument(help="A weights file, or a save_pretrained folder or its Hub name.")
    ],
    out: options.OUT_MODEL,
    architecture: Annotated[
        str | None,
        in_panel(
            "Weights file", "A torchvision or smp architecture, such as fcn_resnet50 or unet."
        ),
    ] = None,
    encoder: Annotated[
        str | None, in_panel("Weights file", "The smp encoder, such as resnet34.")
    ] = None,
    options: Annotated[
        list[str] | None,
        in_panel("Weights file", "Any smp argument. May repeat.", "--option", metavar="NAME=VALUE"),
    ] = None,
    classes: Annotated[
        str | None,
        in_panel("Classes", "The outputs' names in order, or a .txt, .csv or .json file."),
    ] = None,
    background: Annotated[
        str | None, in_panel("Classes", "The class that serves as the background, and gets id 0.")
    ] = None,
    add_background: Annotated[
        bool,
        in_panel("Classes", "Add a background as id 0. Other ids grow by 1.", "--add-background"),
    ] = False,
    mean: Annotated[
        str | None, in_panel("Images", "The mean of RGB in 0..1 to subtract. Default: the model's.")
    ] = None,
    std: Annotated[
        str | None, in_panel("Images", "The deviation to divide by, such as 0.229,0.224,0.225.")
    ] = None,
    size: Annotated[
        str | None,
        in_panel("Images", "A short side, HEIGHTxWIDTH or native. Default: the model's."),
    ] = None,
    overwrite: options.OVERWRITE = False,
) -> None:
    """Import a torchvision, segmentation_models.pytorch (smp) or SegFormer model."""


@app.command()
@forwarded()
def discover(
    model: options.MODEL,
    images: options.UNLABELLED,
    out: options.OUT_FOLDER,
    clusters: Annotated[
        int, Option(help="The most clusters to form. More are smaller and purer.")
    ] = 100,
    seed: Annotated[int, Option(help="The random seed. Another gives other clusters.")] = 0,
    device: options.DEVICE = None,
    overwrite: options.OVERWRITE = False,
) -> None:
    """Cluster what a model calls background, to find candidates for new classes."""


@app.command()
@forwarded()
def check(
    data: options.DATA,
    out: Annotated[
        Path | None, Option(help="An HTML file or a folder for the overlays. Default: the cache.")
    ] = None,
    json: options.JSON = None,
    classes: options.CLASS_NAMES = None,
    overwrite: options.OVERWRITE = False,
) -> None:
    """Show how a data set is read: its layout, its classes, every problem, and overlays."""


@app.command()
@forwarded()
def download(
    name: Annotated[str, Argument(help="The data set: voc or ade20k.")],
    folder: Annotated[Path, Argument(help="Where to put it. Archives already there are used.")],
) -> None:
    """Download one of the paper's data sets and lay it out in FOLDER."""

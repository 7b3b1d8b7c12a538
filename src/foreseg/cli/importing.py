"""`import` and `prepare`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

import foreseg
from foreseg.cli.options import (
    Config,
    Device,
    Epochs,
    ModelFolder,
    NewModel,
    Overwrite,
    Preset,
    Seed,
    Set,
    given_settings,
    training_option,
)

app = Typer()


def _about(panel: str, text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


@app.command("import")
def import_model(
    model: Annotated[
        str, Argument(help="A weights file, or a save_pretrained folder or its Hub name.")
    ],
    out: NewModel,
    architecture: Annotated[
        str | None, _about("Weights file", "torchvision's, such as fcn_resnet50, or smp's: unet.")
    ] = None,
    encoder: Annotated[str | None, _about("Weights file", "smp's, such as resnet34.")] = None,
    options: Annotated[
        list[str] | None,
        _about(
            "Weights file", "Any argument of smp's. May repeat.", "--option", metavar="NAME=VALUE"
        ),
    ] = None,
    classes: Annotated[
        str | None, _about("Classes", "The outputs' names in order, or a .txt, .csv or .json file.")
    ] = None,
    background: Annotated[
        str | None, _about("Classes", "The class that serves as the background, and gets id 0.")
    ] = None,
    add_background: Annotated[
        bool, _about("Classes", "The model has none. Every id grows by 1.", "--add-background")
    ] = False,
    mean: Annotated[str | None, _about("Images", "Of RGB from 0 to 1. Default: its own.")] = None,
    std: Annotated[str | None, _about("Images", "Likewise, such as 0.229,0.224,0.225.")] = None,
    size: Annotated[
        str | None, _about("Images", "A short side, HEIGHTxWIDTH or native. Default: its own.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Take in a torchvision, segmentation_models.pytorch (smp) or SegFormer model."""
    from foreseg.configuration import parse_assignments

    foreseg.import_model(
        model,
        out,
        classes=classes,
        architecture=architecture,
        encoder=encoder,
        options=parse_assignments(options or []),
        mean=mean,
        std=std,
        size=size,
        background=background,
        add_background=add_background,
        overwrite=overwrite,
    )


@app.command()
def prepare(
    context: Context,
    model: ModelFolder,
    images: Annotated[Path, Argument(help="A folder of images. They need no labels.")],
    out: NewModel,
    max_change: Annotated[
        float,
        Option(help="Exit with status 1 if more than this percentage of pixels changes class."),
    ] = 3,
    method: Annotated[
        str | None,
        training_option("prelearn-stats, prelearn or closed-form. Default: by the model."),
    ] = None,
    preset: Preset = None,
    epochs: Epochs = None,
    seed: Seed = None,
    config: Config = None,
    assignments: Set = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a model ready for classes to come, from unlabelled images."""
    foreseg.prepare(
        model,
        images,
        out,
        max_change=max_change,
        config=config,
        device=device,
        overwrite=overwrite,
        **given_settings(context),
    )

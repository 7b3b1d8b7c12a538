"""The arguments and options that several commands share, as annotations."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def in_panel(panel: str, text: str, *names: str, **more: Any) -> Any:
    """An option that `--help` lists under the heading `panel`."""
    return Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


def training(text: str, *names: str, **more: Any) -> Any:
    return in_panel("Training", text, *names, **more)


DATA = Annotated[Path, Argument(help="A labelled data set. Its layout is recognised.")]
MODEL = Annotated[Path, Argument(help="A model folder, or a Hugging Face Hub name.")]
UNLABELLED = Annotated[Path, Argument(help="A folder of images. They need no labels.")]

OUT_MODEL = Annotated[Path, Option(help="The model folder to write.")]
OUT_FOLDER = Annotated[Path, Option(help="The folder to write to.")]
OVERWRITE = Annotated[
    bool,
    Option(
        "--overwrite", help="Replace what is at the outputs: a model, a run, or a file of yours."
    ),
]
JSON = Annotated[Path | None, Option(help="Also write the results to this JSON file.")]
DEVICE = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
QUIET = Annotated[bool, Option("--quiet", help="Show only results, warnings and errors.")]
CLASSES = Annotated[
    str | None,
    Option(help=r"The classes to learn, such as cat,dog or 'tv\, monitor'. Default: all."),
]
CLASS_NAMES = Annotated[str | None, Option(help="Class names, for data that does not give any.")]
EVAL_DATA = Annotated[Path | None, Option(help="Evaluate the model on this data, as eval does.")]
SCALE = Annotated[float, Option(help="Upsample the network's input by this factor.")]
TILE = Annotated[
    str | None,
    Option(
        metavar="WxH",
        help="For a mosaic or panorama: the size of one scene in it, as a training image shows "
        "one. Default: each image is one scene.",
    ),
]

PRESET = Annotated[
    str | None,
    training("paper, small or cpu. Default: the model's own, or small on a GPU and else cpu."),
]
BACKBONE = Annotated[
    str | None,
    training("A timm name: a ViT for closed-form, and otherwise a ResNet, ViT, Swin or ConvNeXt."),
]
WEIGHTS = Annotated[str | None, training("A local file of weights for the backbone, or 'random'.")]
EPOCHS = Annotated[int | None, training("Train each step for this many epochs, not the preset's.")]
MEMORY = Annotated[int | None, training("Store this many exemplar images in the model, to replay.")]
SEED = Annotated[int | None, training("The random seed. Default: 0.")]
OLD_CLASSES = Annotated[
    str | None, training("closed-form: are old objects 'unlabelled' in new images, or 'absent'?")
]
CONFIG = Annotated[Path | None, training("A YAML file of settings. Options override it.")]
SET = Annotated[
    list[str] | None, training("Any setting. May repeat.", "--set", metavar="NAME=VALUE")
]

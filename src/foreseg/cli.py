"""The command line. Each command is a thin call of the Python function of the same name."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Context, Option

import foreseg
from foreseg.console import printable
from foreseg.errors import ForesegError, GateError

app = typer.Typer(
    help="Teach a segmentation model new classes without relabelling old data or forgetting.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _training(text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Training", show_default=False, **more)


Data = Annotated[Path, Argument(help="A labelled data set. Its layout is recognised.")]
ModelFolder = Annotated[Path, Argument(help="A model folder.")]
NewModel = Annotated[Path, Option(help="The model folder to write.")]
OutFolder = Annotated[Path, Option(help="The folder to write to.")]
Json = Annotated[Path | None, Option(help="Also write the figures to this file.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a model or unfinished run at OUT.")]
Learned = Annotated[str | None, Option(help="The classes to learn, such as cat,dog. Default: all.")]
Carved = Annotated[
    list[str] | None,
    Option(metavar="NEW=OLD", help="NEW is cut out of the class OLD on purpose. May repeat."),
]
MaxDrop = Annotated[
    float | None, Option(help="Exit with status 1 if an old class drops by more points than this.")
]
Unnamed = Annotated[str | None, Option(help="Class names, for data that does not give any.")]

Method = Annotated[
    str | None,
    _training("closed-form (the default), prelearn-stats, prelearn, baseline, finetune, joint."),
]
Preset = Annotated[str | None, _training("paper, small or cpu. Default: by the device.")]
Backbone = Annotated[
    str | None, _training("A timm name: a ViT for closed-form, and otherwise a ResNet.")
]
Weights = Annotated[str | None, _training("A local file of weights for the backbone, or 'random'.")]
Epochs = Annotated[int | None, _training("The length of a step, in place of the preset's.")]
Memory = Annotated[int | None, _training("Keep this many images in the model to replay.")]
Seed = Annotated[int | None, _training("Default: 0.")]
OldClasses = Annotated[
    str | None, _training("closed-form: are old objects 'unlabelled' in new images, or 'absent'?")
]
Config = Annotated[Path | None, _training("A YAML file of settings.")]
Set = Annotated[
    list[str] | None, _training("Any setting. May repeat.", "--set", metavar="NAME=VALUE")
]


def _settings(context: Context) -> dict[str, Any]:
    """The training options that the user gave."""
    from foreseg.configuration import look_up, parse_assignments
    from foreseg.methods import METHODS

    flags = "method", "preset", "backbone", "weights", "epochs", "memory", "seed", "old_classes"
    given = {name: context.params[name] for name in flags if context.params.get(name) is not None}
    assigned = parse_assignments(context.params["assignments"] or [])
    known = {name for method in METHODS.values() for name in method.schema.model_fields}
    for name in assigned:
        look_up("setting", name, dict.fromkeys(sorted({*known, *flags})))
        if name in given:
            raise ForesegError(f"{name} is given twice: as --{name} and through --set.")
    return given | assigned


@app.command()
def demo(out: OutFolder = Path("demo"), device: Device = None) -> None:
    """Run three methods on generated scenes, with no download, and write a page about them."""
    foreseg.demo(out, device=device)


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
    settings = _settings(context)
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
        carved=dict(pair.partition("=")[::2] for pair in carved or []),
        test=test,
        max_drop=max_drop,
        config=config,
        device=device,
        overwrite=overwrite,
        **_settings(context),
    )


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
    method: Annotated[str | None, _training("Such as prelearn,prelearn:init=mib,joint.")] = None,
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
        **_settings(context),
    )


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal
    try:
        app(prog_name="foreseg")
    except (ForesegError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except GateError as error:
        print(f"Failed: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)

"""Opening models of torchvision, segmentation_models.pytorch and transformers from files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import get_pretrained_cfg
from torch import Tensor, nn

from foreseg.configuration import look_up
from foreseg.data.disk import existing
from foreseg.data.documents import read_json
from foreseg.data.findings import some
from foreseg.data.resizing import Size
from foreseg.errors import ForesegError, first_line
from foreseg.model.foreign.checkpoints import load_weights, read_weights
from foreseg.model.hub import fetch, hub_name

RgbValues = tuple[float, ...]
"""One value for each of red, green and blue, on a scale from 0 to 1."""

_WEIGHTS = ".pt", ".pth", ".ckpt", ".bin", ".safetensors"
_SMP_FIXED = {"encoder_weights": None, "aux_params": None}
_HALVES = (0.5,) * 3, (0.5,) * 3
_SMP_NORMALISATIONS: dict[str, tuple[RgbValues, RgbValues]] = {
    "inception": _HALVES,
    "xception": _HALVES,
    "dpn": ((124 / 255, 117 / 255, 104 / 255), (1 / (0.0167 * 255),) * 3),
}
"""The mean and std of encoders that do not use ImageNet's, by the start of their names."""


@dataclass(frozen=True)
class ForeignModel:
    """A model, with the normalisation, class names and input size that its files give."""

    model: nn.Module
    mean: RgbValues = IMAGENET_DEFAULT_MEAN
    std: RgbValues = IMAGENET_DEFAULT_STD
    classes: Mapping[int, str] | None = None
    size: int | Size | None = None


def open_source(
    model: str | Path | nn.Module,
    architecture: str | None,
    encoder: str | None,
    options: Mapping[str, Any],
) -> ForeignModel:
    if isinstance(model, nn.Module) or not Path(model).is_file():
        source = _from_module(model) if isinstance(model, nn.Module) else _from_folder(model)
        if architecture or encoder or options:
            raise ForesegError(
                "This model describes itself. Leave out --architecture, --encoder and --option."
            )
        return source
    path, known = Path(model), torchvision.models.list_models(torchvision.models.segmentation)
    if architecture is None:
        raise ForesegError(
            f"{path} does not say what its weights are for. Give torchvision's --architecture "
            f"({', '.join(known)}), or that of segmentation_models.pytorch with its --encoder. "
            "For a model saved by `save_pretrained`, give its folder."
        )
    if encoder:
        return _from_smp(path, {"arch": architecture, "encoder_name": encoder, **options})
    if options or architecture.lower() not in known:
        raise ForesegError(
            f"Without --encoder, --architecture is one of torchvision's, which take no --option: "
            f"{', '.join(known)}. For segmentation_models.pytorch, add the --encoder."
        )
    weights = read_weights(path, "classifier")
    outputs = _output_count(weights, "classifier.")
    network = torchvision.models.get_model(architecture, weights_backbone=None, num_classes=outputs)
    load_weights(network, weights, path, f"Is it really a {architecture}?")
    return ForeignModel(network)


def _from_module(model: nn.Module) -> ForeignModel:
    config: Any = getattr(model, "config", None)
    if isinstance(config, dict) and isinstance(config.get("encoder_name"), str):
        return ForeignModel(model, *_smp_normalisation(config))
    labels = getattr(config, "id2label", None) or {}
    named = labels and not all(re.fullmatch(r"LABEL_\d+", str(name)) for name in labels.values())
    classes = {int(index): str(name) for index, name in labels.items()}
    return ForeignModel(model, classes=classes if named else None)


def _from_folder(name: str | Path) -> ForeignModel:
    folder = _local_folder(name)
    path = folder / "config.json"
    if not path.is_file():
        raise ForesegError(
            f"{name} has no config.json, so `save_pretrained` did not write it. Give the weights "
            "file itself, with --architecture."
        )
    config = read_json(path)
    if isinstance(config, dict) and "_model_class" in config:
        arguments = {key: value for key, value in config.items() if not key.startswith("_")}
        weights = existing(folder / "model.safetensors")
        return _from_smp(weights, arguments | {"arch": config["_model_class"]})
    if isinstance(config, dict) and config.get("model_type") == "segformer":
        return _from_segformer(folder)
    raise ForesegError(
        f"{path} describes neither a SegFormer nor a model of segmentation_models.pytorch. Load "
        "the model in Python, and give it to `foreseg.import_model`."
    )


def _local_folder(name: str | Path) -> Path:
    """The folder itself, or what the Hub has of the model's description and weights."""
    if not (
        isinstance(name, str) and Path(name).suffix not in _WEIGHTS and (match := hub_name(name))
    ):
        return existing(Path(name))
    failure = f"{name} is no folder here, and cannot be fetched from the Hugging Face Hub"
    folder = fetch(*match, "*.json", failure)
    for weights in "model*.safetensors", "pytorch_model*.bin":
        if not any(folder.glob("*.safetensors")):
            fetch(match[0], folder.name, weights, failure)
    return folder


def _from_smp(path: Path, arguments: dict[str, Any]) -> ForeignModel:
    smp = _import_extra("segmentation_models_pytorch", "segmentation-models-pytorch")
    look_up("architecture", str(arguments["arch"]).lower(), smp.MODEL_ARCHITECTURES_MAPPING)
    weights = read_weights(path, "segmentation_head")
    outputs = {"classes": _output_count(weights, "segmentation_head.")}
    try:
        model = smp.create_model(**outputs | arguments | _SMP_FIXED)
    except Exception as error:  # smp and timm each have their own for a wrong argument
        raise ForesegError(f"Cannot build the model of {path}: {first_line(error)}") from error
    advice = "Check --architecture and --encoder, and give other arguments as --option NAME=VALUE."
    load_weights(model, weights, path, advice)
    return ForeignModel(model, *_smp_normalisation(arguments))


def _smp_normalisation(arguments: Mapping[str, Any]) -> tuple[RgbValues, RgbValues]:
    """The mean and std of the encoder's pretrained weights. smp itself would ask the Hub."""
    encoder = arguments.get("encoder_name", "")
    if encoder.startswith("tu-") and (known := get_pretrained_cfg(encoder.removeprefix("tu-"))):
        return known.mean, known.std
    if arguments.get("encoder_weights") == "advprop":
        return _HALVES
    found = (values for start, values in _SMP_NORMALISATIONS.items() if encoder.startswith(start))
    return next(found, (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))


def _from_segformer(folder: Path) -> ForeignModel:
    transformers = _import_extra("transformers", "transformers")
    try:
        # Naming the attention keeps config.json from naming code to fetch for it.
        model, loading = transformers.SegformerForSemanticSegmentation.from_pretrained(
            folder, attn_implementation="eager", weights_only=True, output_loading_info=True
        )
        processor = None
        if (folder / "preprocessor_config.json").exists():
            processor = transformers.SegformerImageProcessor.from_pretrained(folder)
    except Exception as error:  # those of the library, and of each file type
        raise ForesegError(f"Cannot load the SegFormer {folder}: {first_line(error)}") from error
    if missing := loading["missing_keys"]:
        raise ForesegError(
            f"{folder} is not a trained segmentation model: it lacks {some(sorted(missing))}."
        )
    classes = _from_module(model).classes
    if processor is None:
        return ForeignModel(model, classes=classes)
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean_std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0], [1])
    mean, std = (tuple(value / scale for value in values) for values in mean_std)
    size = (processor.size["height"], processor.size["width"]) if processor.do_resize else None
    return ForeignModel(model, mean, std, classes, size)


def _output_count(weights: Mapping[str, Tensor], head: str) -> int:
    """The length of the head's last bias. If it has none, loading the weights will say so."""
    biases = [name for name in weights if name.startswith(head) and name.endswith(".bias")]
    return len(weights[max(biases)]) if biases else 1


def _import_extra(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ForesegError(f"This model needs {module}: pip install {package}") from error

"""A trained model, and the folder that holds it. See docs/model-folder.md for the format."""

import copy
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from foreseg import __version__
from foreseg.configuration import resolve
from foreseg.data import Mask, RgbImage
from foreseg.data.conversion import Conversion
from foreseg.data.findings import some
from foreseg.data.input_reader import InputReader, RangeOption, blanked
from foreseg.data.inputs import Images, is_batch, is_one, unpack
from foreseg.data.raster import Valid
from foreseg.engine.inference import Prediction, Predictor
from foreseg.engine.tiling import InferenceScale
from foreseg.errors import ForesegError, first_line
from foreseg.methods.registry import METHODS
from foreseg.model.card import CARD, card
from foreseg.model.contents import has_edited_card
from foreseg.model.description import FORMAT_VERSION, ModelDescription
from foreseg.model.hub import DESCRIPTION, ModelSource
from foreseg.model.image_list import ImageList, read_image_list, write_image_list
from foreseg.networks.base import Network
from foreseg.runtime.cache import digest
from foreseg.runtime.console import log
from foreseg.runtime.files import write_file
from foreseg.runtime.hardware import Hardware
from foreseg.runtime.tensor_files import checksum, load_tensors, save_tensors
from foreseg.settings import Scope

BACKBONE = "backbone.safetensors"

LoadedImage = Image.Image | np.ndarray | Tensor
"""An image in memory, with channels first, last or absent; or a batch, with four dimensions."""
Confidence = NDArray[np.float32]
"""The probability of each pixel's predicted class, from 0 to 1."""
Masks = Mask | list[Mask]
MasksAndConfidences = tuple[Mask, Confidence] | tuple[list[Mask], list[Confidence]]


class ScaleOptions(TypedDict, total=False):
    tile: int | str | None
    scale: float
    value_range: RangeOption


class Model:
    """An opened model folder or Hugging Face Hub model. `foreseg.load` makes one.

    Attributes:
        folder (Path): Where its files are.
        description (ModelDescription): Its classes, settings and training steps.
    """

    _cached_network: Callable[[], Network] | None = None

    def __init__(self, folder: str | Path, device: str | None = None) -> None:
        self.source = ModelSource.find(folder)
        self.folder = self.source.folder
        self.description = ModelDescription.read(self.folder)
        saved, schema = self.description.settings, self.description.network_type.schema
        if self.source.repository:  # never open paths that a downloaded model names
            saved |= {name: None for name in saved if name in _folder_settings()}
            if saved.get("weights") not in (None, "pretrained"):
                saved["weights"] = "random"
        try:
            if method := METHODS.get(self.description.method):
                if not issubclass(method.schema, schema):
                    raise ForesegError(
                        f"the method {method.name} has no {self.description.network} network."
                    )
                self.settings = resolve(method.schema, {}, saved)
            else:  # a user's own method, whose code is not needed to predict
                self.settings = resolve(schema, saved, {})
        except ForesegError as error:
            raise ForesegError(f"{self.folder / DESCRIPTION} is damaged: {error}") from error
        self.hardware = Hardware.choose(device, self.settings.precision)

    def __repr__(self) -> str:
        classes = f"{len(self.classes)} classes ({some(self.classes, 6)})"
        method, device = self.description.method, self.hardware.device
        return f"<Model {self.source.name!r}: {classes}, {method}, on {device}>"

    @property
    def classes(self) -> list[str]:
        """The class names in id order. Id 0 is the background, and a freed id "(removed 5)"."""
        return list(self.description.classes)

    @property
    def conversion(self) -> Conversion:
        """The bands and the range of values by which images become 8-bit RGB."""
        return self.description.conversion

    @overload
    def predict(
        self, images: LoadedImage, *, confidence: Literal[False] = ..., **kw: Unpack[ScaleOptions]
    ) -> Mask: ...
    @overload
    def predict(
        self, images: LoadedImage, *, confidence: Literal[True], **kw: Unpack[ScaleOptions]
    ) -> tuple[Mask, Confidence]: ...
    @overload
    def predict(
        self, images: Images, *, confidence: Literal[False] = ..., **kw: Unpack[ScaleOptions]
    ) -> Masks: ...
    @overload
    def predict(
        self, images: Images, *, confidence: Literal[True], **kw: Unpack[ScaleOptions]
    ) -> MasksAndConfidences: ...
    @overload
    def predict(
        self, images: Images, *, confidence: bool, **kw: Unpack[ScaleOptions]
    ) -> Masks | MasksAndConfidences: ...
    def predict(
        self,
        images: Images,
        *,
        confidence: bool = False,
        tile: int | str | None = None,
        scale: float = 1.0,
        value_range: RangeOption = None,
    ) -> Masks | MasksAndConfidences:
        """Predict the class id of each pixel, at the image's own size.

        Args:
            images: A file, a Pillow image, or an RGB array or tensor; a list or a batch of these;
                or a folder.
            confidence: Also return the probability of each pixel's class, from 0 to 1.
            tile: For a mosaic or panorama, the size of one scene in it: 512, or "480x360" (width
                by height). By default an image is one scene, as in training.
            scale: Upsample the network's input by this factor.
            value_range: The values of black and white in deep images, if they are not the model's.

        Returns:
            A (height, width) mask for one image, a (count, height, width) array for a batch, and
                a list of masks for a list or a folder. With `confidence`, a pair: the masks, and
                the probabilities in the same form.
        """
        view, reader = InferenceScale.of(tile, scale), self.reader.given(value_range, images)
        items = [images] if is_one(images) else unpack(images)
        valid: dict[int, Valid | None] = {}

        def read(index: int) -> RgbImage:
            rgb, valid[index] = reader.read(items[index])
            return rgb

        def arrays(index: int, found: Prediction) -> list[np.ndarray]:
            maps: list[np.ndarray] = [found.mask]
            if found.confidence is not None:
                maps.append(found.confidence / np.float32(255))
            return [blanked(values, valid[index]) for values in maps]

        results: list[Any]
        if is_one(images):
            results = arrays(0, self.predictor.one(read(0), view, confidence))
        else:
            each = self.predictor.each(range(len(items)), read, arrays, view, confidence)
            results = list(map(np.stack if is_batch(images) else list, zip(*each, strict=True)))
        return (results[0], results[1]) if confidence else results[0]

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.read_network(), self.hardware)

    @cached_property
    def reader(self) -> InputReader:
        return InputReader(self.conversion, self.predictor.pixel_budget.taken)

    def read(self, part: str) -> dict[str, Tensor]:
        """The tensors of one part: "weights", the method's "state", or "memory" (exemplars).

        From format version 2, the "backbone" is a part too. "weights" includes it.
        """
        name, remedy = f"{part}.safetensors", "Restore the model folder from a copy."
        tensors = load_tensors(self.source.file(name), remedy, self.description.files.get(name))
        if part == "weights" and self.description.format_version > 1:
            return self.read("backbone") | tensors
        return tensors

    def verify(self) -> None:
        """Raise `ForesegError` if a part is missing, damaged or another model's."""
        self.read_network()
        self.read("state")
        if self.description.stored_images:
            self.read("memory")

    def read_image_list(self) -> ImageList:
        return read_image_list(self.source, self.description)

    def read_network(self) -> Network:
        """A new network with the model's weights, which the caller may change."""
        return copy.deepcopy(self._cached_network()) if self._cached_network else self._restore()

    @contextmanager
    def caching_network(self) -> Iterator[None]:
        """Inside the block, `read_network` reads the weights once and returns copies."""
        self._cached_network = cache(self._restore)
        try:
            yield
        finally:
            self._cached_network = None

    def _restore(self) -> Network:
        weights = self.read("weights")
        try:
            return self.description.network_type.restore(self.settings, len(self.classes), weights)
        except RuntimeError as error:
            cause = first_line(error)
            raise ForesegError(
                f"The weights in {self.folder} do not fit its {DESCRIPTION}: {cause}"
            ) from error


def _folder_settings() -> set[str]:
    return set().union(*(method.schema.names_in(Scope.FOLDER) for method in METHODS.values()))


def opened(model: str | Path | Model, device: str | None) -> Model:
    """`model`, opened on `device` if it is a folder or a Hub name. A `Model` keeps its device."""
    return model if isinstance(model, Model) else Model(model, device)


def opened_for_use(model: str | Path | Model, device: str | None) -> Model:
    """As `opened`, with a warning if the folder is that of a rejected model."""
    loaded = opened(model, device)
    if loaded is not model and (reasons := loaded.description.rejected):
        log.warning(f"{loaded.source.name} is a rejected model. {' '.join(reasons)}")
    return loaded


def write_model(
    folder: Path,
    description: ModelDescription,
    parts: dict[str, dict[str, Tensor]],
    images: ImageList | None = None,
    parent: Model | None = None,
) -> None:
    """Write a folder of the current format. A backbone that equals `parent`'s shares its file."""
    backbone = {k: v for k, v in parts["weights"].items() if k.startswith("backbone.")}
    head = {k: v for k, v in parts["weights"].items() if k not in backbone}
    saved = {f"{part}.safetensors": t for part, t in (parts | {"weights": head}).items()}
    for name, tensors in saved.items():
        save_tensors(folder / name, tensors)
    if parent and _has_backbone(parent, backbone):
        link_or_copy(parent.source.file(BACKBONE), folder / BACKBONE)
    else:
        save_tensors(folder / BACKBONE, backbone)
    if images is not None:
        write_image_list(folder, images)
    stored = sum(name.endswith(".image") for name in parts.get("memory", ()))
    update = {
        "format_version": FORMAT_VERSION,
        "foreseg_version": __version__,
        "files": {name: checksum(t) for name, t in (saved | {BACKBONE: backbone}).items()},
        "stored_images": stored,
    }
    write_description(folder, description.model_copy(update=update))


def _has_backbone(model: Model, backbone: dict[str, Tensor]) -> bool:
    """Whether `model` has a backbone file, with exactly these tensors."""
    if model.description.format_version == 1:
        return False
    theirs = model.read("backbone")
    return theirs.keys() == backbone.keys() and all(
        ours.dtype == theirs[name].dtype and torch.equal(ours.cpu(), theirs[name])
        for name, ours in backbone.items()
    )


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link is safe, because a model's files are only ever replaced whole."""
    try:
        target.hardlink_to(source.resolve())  # the Hub's cache holds symbolic links
    except OSError:  # another disk, or one without hard links
        shutil.copyfile(source, target)


def write_description(folder: Path, description: ModelDescription) -> None:
    """Write `model.json`, and the card unless someone has edited it."""
    before = ModelDescription.read(folder) if (folder / DESCRIPTION).exists() else description
    if not has_edited_card(folder, before):
        text = card(description).encode()
        files = description.files | {CARD: digest(text)}
        description = description.model_copy(update={"files": files})
        write_file(folder / CARD, text, durable=True)
    write_file(folder / DESCRIPTION, description.model_dump_json(indent=2).encode(), durable=True)

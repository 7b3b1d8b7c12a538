"""A trained model, and the folder that holds it. See docs/model-folder.md for the format."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from torch import Tensor

from foreseg.configuration import look_up, resolve
from foreseg.data import as_picture, read_image
from foreseg.data.sample import Mask, Picture
from foreseg.errors import ForesegError
from foreseg.files import write_file
from foreseg.hardware import Hardware
from foreseg.inference import Predictor
from foreseg.methods import METHODS
from foreseg.networks.base import Network
from foreseg.networks.kinds import network_types
from foreseg.tensor_files import load_tensors, save_tensors

FORMAT_VERSION = 1
DESCRIPTION = "model.json"


class StepRecord(BaseModel):
    """One step in a model's lineage."""

    method: str
    added: list[str]
    images: int
    seconds: float
    device: str
    ranks: PositiveInt
    synchronised_norm: bool
    recipe: dict[str, Any]
    """The settings, classes, data and parent that decided the step."""


class Description(BaseModel):
    """What `model.json` holds."""

    format_version: int = FORMAT_VERSION
    classes: list[str] = Field(min_length=2)
    network: str
    method: str
    preset: str
    settings: dict[str, Any]
    lineage: list[StepRecord] = Field(min_length=1)

    @classmethod
    def read(cls, folder: Path) -> "Description":
        path = folder / DESCRIPTION
        if not path.is_file():
            found = f"it has no {DESCRIPTION}" if folder.exists() else "it does not exist"
            raise ForesegError(f"{folder} is not a model folder: {found}.")
        try:
            values = json.loads(path.read_bytes())
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise ForesegError(
                    f"{folder} has format version {version}, and this foreseg reads up to "
                    f"{FORMAT_VERSION}. Upgrade foreseg."
                )
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ForesegError(f"{path} is damaged: {fault['loc']}: {fault['msg']}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise ForesegError(f"{path} is damaged: {error!r}.") from error

    @property
    def network_type(self) -> type[Network]:
        return look_up("network", self.network, network_types())


class Model:
    """A model folder, opened. `foreseg.load` makes one."""

    def __init__(self, folder: str | Path, device: str | None = None) -> None:
        self.folder = Path(folder)
        self.description = Description.read(self.folder)
        saved, schema = self.description.settings, self.description.network_type.schema
        try:
            if method := METHODS.get(self.description.method):
                self.settings = resolve(method.schema, {}, saved)
            else:  # a user's own method, whose code predicting does without
                self.settings = resolve(schema, saved, {})
        except ForesegError as error:
            raise ForesegError(f"{self.folder / DESCRIPTION} is damaged: {error}") from error
        self.hardware = Hardware.choose(device, self.settings.precision)

    @property
    def classes(self) -> list[str]:
        """The class names in id order. Id 0 is the background."""
        return list(self.description.classes)

    def predict(self, image: str | Path | Picture | Image.Image) -> Mask:
        """The class id of each pixel of a file, an RGB array or a Pillow image."""
        picture = read_image(Path(image)) if isinstance(image, str | Path) else as_picture(image)
        return self.predictor.predict(picture)

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.read_network(), self.hardware)

    def read(self, part: str) -> dict[str, Tensor]:
        """The "weights", the method's "state" or the "memory"."""
        path = self.folder / f"{part}.safetensors"
        return load_tensors(path, "Restore the model folder from a copy.")

    def read_network(self) -> Network:
        weights = self.read("weights")
        try:
            return self.description.network_type.restore(self.settings, len(self.classes), weights)
        except RuntimeError as error:
            cause = str(error).splitlines()[:2][-1].strip()[:300]
            raise ForesegError(
                f"The weights in {self.folder} do not fit its {DESCRIPTION}: {cause}"
            ) from error


def load(model: str | Path, device: str | None = None) -> Model:
    """Open a model folder to predict with. No code from it is run."""
    loaded = Model(model, device)
    _ = loaded.predictor  # damaged weights should show now, not at the first image
    return loaded


def write_model(
    folder: Path, description: Description, parts: dict[str, dict[str, Tensor]]
) -> None:
    for part, tensors in parts.items():
        save_tensors(folder / f"{part}.safetensors", tensors)
    write_file(folder / DESCRIPTION, description.model_dump_json(indent=2).encode(), durable=True)

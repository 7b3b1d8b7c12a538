"""The settings of a training step. Each method extends `Settings` with fields of its own."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from foreseg.runtime.cache import digest

RETIRED = {
    "ample_share",
    "classifier_lr_factor",
    "freeze_norm",
    "iterations_per_class",
    "later_lr",
    "max_gradient_norm",
}
"""Version 0.1.0 saved these for every `LoopSettings`, even for a method that does not use them.
Where a method lacks one, it is ignored in model folders, recipes and studies."""


class Scope(Enum):
    """Marks a setting that does not affect every step, as in `Annotated[float, Scope.LATER]`."""

    FIRST = "it is fixed after the first step"
    LATER = "it has no effect on the first step"
    ONCE = "it describes one later step's data, so the next step does not inherit it"
    NONE = "it changes how a step runs and not what it learns"
    FOLDER = "it names a folder, whose files decide what is learned"


class Settings(BaseModel):
    """The settings that all methods share."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    backbone: Annotated[str, Scope.FIRST] = "resnet101.tv_in1k"
    """A timm model name."""
    weights: Annotated[str, Scope.FIRST] = "pretrained"
    """Either "pretrained" (from the Hugging Face Hub), "random", or the path of a local file."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    precision: Literal["auto", "bf16", "fp32"] = "auto"

    @classmethod
    def field_defaults(cls) -> dict[str, Any]:
        """Each setting's default, before any preset, as a JSON value."""
        return cls.model_construct().model_dump(mode="json")

    @classmethod
    def names_in(cls, scope: Scope) -> set[str]:
        return {name for name, field in cls.model_fields.items() if scope in field.metadata}

    @classmethod
    def retired(cls) -> set[str]:
        """The names in `RETIRED` that these settings once had."""
        return set()

    def shared_with(self, schema: type["Settings"]) -> dict[str, Any]:
        """The values that mean the same to `schema`: those of the nearest base that both have."""
        base: Any = next(base for base in schema.__mro__ if isinstance(self, base))
        return self.model_dump(include=base.model_fields.keys() - self.names_in(Scope.ONCE))

    def decisive(self, *, first_step: bool) -> dict[str, Any]:
        """The values that decide what the first step, or a later one, learns."""
        scopes = (Scope.LATER, Scope.ONCE) if first_step else (Scope.FIRST,)
        excluded = set().union(*map(self.names_in, (Scope.NONE, *scopes)))
        values = self.model_dump(mode="json", exclude=excluded)
        folders = (name for name in self.names_in(Scope.FOLDER) if values.get(name))
        return values | {name: _listing(Path(values[name])) for name in folders}

    def without_memory(self) -> Self:
        """These settings for a model that keeps no exemplars."""
        return self

    @property
    def stored_images(self) -> int:
        """How many exemplars the model folder keeps."""
        return 0

    @property
    def images_per_iteration(self) -> int:
        return 1

    def for_timing(self, epochs: int, max_pixels: float) -> dict[str, Any]:
        """The changes that make a step a short timing run, of at most `max_pixels` a batch."""
        return {"weights": "random"}


def _listing(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
    contents = digest(*((f.relative_to(folder).as_posix(), f.stat().st_size) for f in files))
    return f"{len(files)} files, {contents}"


class LoopSettings(Settings):
    """The settings of methods that train DeepLab-V3. The defaults are the paper's."""

    output_stride: Annotated[int, Field(multiple_of=8, ge=8, le=16), Scope.FIRST] = 16
    atrous_rates: Annotated[tuple[PositiveInt, ...], Scope.FIRST] = (6, 12, 18)
    head_width: Annotated[PositiveInt, Scope.FIRST] = 256
    crop: Annotated[int, Field(multiple_of=16, ge=32, le=4096), Scope.FIRST] = 512
    image_size: Annotated[int, Field(ge=32, le=8192), Scope.FIRST] = 704
    """Training images with a longer side than this are shrunk to it before they are cropped."""

    batch_size: PositiveInt = 16
    """Images in an iteration, over all processes."""
    epochs: PositiveInt = 30
    """The length of a step, unless `iterations` or `iterations_per_class` sets it."""
    iterations: Annotated[PositiveInt | None, Scope.FIRST] = None
    """The length of the first step."""
    iterations_per_class: Annotated[PositiveInt | None, Scope.LATER] = None
    """A later step runs this many for each class that it labels, the background included."""
    lr: Annotated[PositiveFloat, Scope.FIRST] = 1e-2
    later_lr: Annotated[PositiveFloat, Scope.LATER] = 1e-3
    classifier_lr_factor: Annotated[PositiveFloat, Scope.LATER] = 1.0
    """In a later step, the classifier's learning rate is this times `later_lr`."""
    warm_up: Annotated[float, Field(ge=0, le=1), Scope.LATER] = 0.0
    """The share of a later step over which the learning rate rises from a thousandth."""
    ample_share: Annotated[NonNegativeFloat, Scope.LATER] = 0.0
    """A step is small if it has less than this share of the largest earlier step's images."""
    max_prior_shift: Annotated[NonNegativeFloat, Scope.LATER] = 0.0
    """The most by which `LoopMethod.prior_shift` lowers the new classes' biases."""
    max_gradient_norm: Annotated[PositiveFloat | None, Scope.LATER] = None
    """Clips a later step's gradient: the features' and the classifier's, each by itself."""
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    nesterov: bool = False
    weight_decay: NonNegativeFloat = 1e-4
    freeze_norm: Annotated[bool, Scope.LATER] = True
    """Keep BatchNorm's statistics as the first step left them."""
    memory: NonNegativeInt = 0
    """How many training images the model keeps as exemplars, to replay in later steps."""

    speedup: Annotated[Literal["auto", "compile", "eager"], Scope.NONE] = "auto"
    checkpoint_seconds: Annotated[NonNegativeFloat | None, Scope.NONE] = None
    """By default 30, or as much longer as keeps saving under 2% of the time."""

    @classmethod
    def retired(cls) -> set[str]:
        return RETIRED - cls.model_fields.keys()

    def without_memory(self) -> Self:
        return self.model_copy(update={"memory": 0})

    @property
    def stored_images(self) -> int:
        return self.memory

    @property
    def images_per_iteration(self) -> int:
        return self.batch_size

    def for_timing(self, epochs: int, max_pixels: float) -> dict[str, Any]:
        batch_size = int(min(self.batch_size, max(2, max_pixels / self.crop**2)))
        changes = {"epochs": epochs, "batch_size": batch_size, "lr": 1e-6, "memory": 0}
        return super().for_timing(epochs, max_pixels) | changes

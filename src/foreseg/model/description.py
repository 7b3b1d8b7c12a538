"""What `model.json` holds. Reading it needs no PyTorch."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from foreseg.data.conversion import Conversion
from foreseg.data.names import class_key
from foreseg.errors import ForesegError, validation_faults
from foreseg.model.hub import DESCRIPTION

if TYPE_CHECKING:
    from foreseg.engine.metrics import Scores
    from foreseg.networks.base import Network

FORMAT_VERSION = 2
EDIT = "edit"
"""The `method` of a step that `foreseg edit` made."""


class ScoreRecord(BaseModel):
    """A model's IoU on a data set, in percent. It is `None` for a class that the data lacks."""

    data: str
    images: int
    protocol: str
    iou: dict[str, float | None]
    old: float | None
    new: float | None
    miou: float | None

    @classmethod
    def of(cls, scores: "Scores", data: str) -> "ScoreRecord":
        """`data` names the data set. It is published with the model, so give no path."""
        record = cls(data=data, **scores.as_json())
        if all(iou is None for iou in list(scores.iou.values())[1 : scores.old_classes]):
            record.old = None  # it would be the background's IoU alone
        return record


class StepRecord(BaseModel):
    """One training step or edit in a model's lineage."""

    method: str
    added: list[str]
    images: int
    seconds: float
    device: str
    ranks: PositiveInt
    synchronised_norm: bool
    recipe: dict[str, Any]
    """Everything that determines the step's result: settings, classes, data and parent model."""
    scores: ScoreRecord | None = None
    """The model's scores after this step."""
    changes: list[str] = []
    """For an edit, what it did, in words."""


class ModelDescription(BaseModel):
    """The content of `model.json`: a model's classes in id order, settings and training steps."""

    format_version: int = FORMAT_VERSION
    classes: list[str] = Field(min_length=2)
    """An id whose class was removed or merged away holds a placeholder, such as "(removed 5)"."""
    network: str
    method: str
    preset: str
    settings: dict[str, Any]
    lineage: list[StepRecord] = Field(min_length=1)
    conversion: Conversion = Conversion()
    """How deep images, and those with other bands, become the RGB that the network reads."""
    stored_images: NonNegativeInt = 0
    """How many exemplar images the folder holds. `write_model` counts them."""
    former_names: dict[int, str] = {}
    """The last name of each id that an edit freed."""
    rejected: list[str] = []
    """Why a gate rejected the model, if one did."""
    foreseg_version: str | None = None
    """The version that wrote the folder."""
    files: dict[str, str] = {}
    """The checksum of each part and of the card, which binds them to this description."""

    @field_validator("classes")
    @classmethod
    def _are_distinct(cls, names: list[str]) -> list[str]:
        counts = Counter(map(class_key, names))
        if twice := [name for name in names if counts[class_key(name)] > 1]:
            raise ValueError(f"{twice[0]!r} is listed twice")
        return names

    @classmethod
    def read(cls, folder: Path) -> "ModelDescription":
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
            if version == 1:
                values["conversion"] = Conversion(version_1=True)
            return cls.model_validate(values)
        except ValidationError as error:
            raise ForesegError(f"{path} is damaged: {validation_faults(error)}") from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ForesegError(f"{path} is damaged: {error!r}.") from error

    @property
    def network_type(self) -> "type[Network]":
        from foreseg.networks.registry import find_network

        return find_network(self.network)

    @property
    def scores(self) -> ScoreRecord | None:
        return self.lineage[-1].scores

    def earlier_names(self) -> dict[str, int]:
        """For each name that a class has had, that class's id now: 0 if it was removed."""
        ids: dict[str, int] = {}
        count = 1
        for step in self.lineage:
            ids |= {name: class_id for class_id, name in enumerate(step.added, count)}
            count += len(step.added)
            if step.method == EDIT:
                ids = {name: step.recipe["ids"][class_id] for name, class_id in ids.items()}
                ids |= {name: class_id for class_id, name in enumerate(step.recipe["classes"])}
        return ids

    def scored(self, scores: ScoreRecord) -> "ModelDescription":
        """A copy whose last step has these `scores`."""
        last = self.lineage[-1].model_copy(update={"scores": scores})
        return self.model_copy(update={"lineage": [*self.lineage[:-1], last]})

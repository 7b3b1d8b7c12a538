"""What `add` and `prepare` conclude about the model that they made."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel


class ClassVerdict(BaseModel):
    """One class, in percent. A figure is `None` where there is no estimate of it.

    Attributes:
        is_new: Whether the step added it.
        iou_before: The parent's IoU, on labelled images that did not train the class.
        iou: The new model's, on the same images.
        precision: Likewise.
        recall: Likewise.
        drop: The points of IoU that an old class lost. Where the images do not label it, the share
            of its predicted pixels that it lost or gained. `None` if they do not show it.
        remembered_drop: The same on the segments that `closed-form` keeps of its earlier images.
            `None` if ten labelled images or more judge the class.
        objects: How many sizeable objects of an old class the images show.
        objects_lost: How many of those went mostly to a new class.
        lost_to: The classes that took its pixels, each with its share of them.
    """

    is_new: bool
    iou_before: float | None = None
    iou: float | None = None
    precision: float | None = None
    recall: float | None = None
    drop: float | None = None
    remembered_drop: float | None = None
    objects: int = 0
    objects_lost: int = 0
    lost_to: dict[str, float] = {}


class Verdict(BaseModel):
    """Whether a model may be shipped, and why.

    Attributes:
        passed: `None` if no limit was set.
        problems: What is wrong with the model, each with its likely cause. With a limit, any of
            them rejects it.
        cautions: What could not be judged, and other limits of the evidence.
        limits: Those of `max_drop`, `min_iou` and `max_change` that were set.
        images: How many images the models were compared on.
        classes: The figures of each class but the background, by name.
        changed: For `prepare`, the percentage of pixels that changed class.
        model: Where the model lies: `out`, or beside it if it was rejected.
        review: The review page, if there is one.
    """

    passed: bool | None
    problems: list[str] = []
    cautions: list[str] = []
    limits: dict[str, float] = {}
    images: int = 0
    classes: dict[str, ClassVerdict] = {}
    changed: float | None = None
    model: Path | None = None
    review: Path | None = None


if TYPE_CHECKING:
    _NativePath = Path
else:
    _NativePath = type(Path())  # before Python 3.12, `Path` itself cannot be subclassed


class ModelPath(_NativePath):
    """The path of a model that `add` or `prepare` wrote.

    Attributes:
        verdict (Verdict): What the command concluded about it.
    """

    verdict: Verdict

    def __reduce__(self) -> tuple[Any, ...]:
        own = {"verdict": self.verdict} if hasattr(self, "verdict") else None
        return type(self), (str(self),), own

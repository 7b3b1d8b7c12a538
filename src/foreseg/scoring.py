"""`eval`: how well a model segments labelled images."""

from collections.abc import Sequence
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Literal

import numpy as np

from foreseg import ranks
from foreseg.console import say, track
from foreseg.data import Data, open_split
from foreseg.data.sample import BACKGROUND, Mask, Sample, Split
from foreseg.errors import ForesegError
from foreseg.files import write_file
from foreseg.inference import AS_TRAINED, Predictor
from foreseg.metrics import Confusion, Scores, count_pixels
from foreseg.model import Description, Model, ScoreRecord, opened
from foreseg.resizing import resize_image, resize_map, scaled
from foreseg.scenario import Names, class_ids, listed, relabel
from foreseg.tiling import View

WHOLE = "whole images"


def eval(
    model: str | Path | Model,
    data: Data,
    *,
    split: Literal["val", "train", "all"] = "val",
    classes: Names | None = None,
    tile: int | str | None = None,
    scale: float = 1.0,
    json: str | Path | None = None,
    device: str | None = None,
) -> Scores:
    """Score `model` on the whole images of a `split` of `data`.

    `classes` names the classes of data that does not name them itself. `tile` and `scale` are as in
    `predict`, so that their effect can be measured.
    """
    view, loaded = View.of(tile, scale), opened(model, device)
    images = open_split(data, split, names=listed(classes) or None)
    protocol = WHOLE + f", in tiles of {tile}" * bool(tile) + f", at scale {scale:g}" * (scale != 1)
    scores = score(loaded, images, protocol, view)
    if json is not None:
        ranks.on_leader(lambda: write_file(Path(json), dumps(scores.as_json(), indent=2).encode()))
    scores.show()
    return scores


def with_scores(model: Model, data: Data) -> Description:
    """The model's description, with its scores on the `val` split of `data`."""
    split = open_split(data, "val")
    return model.description.scored(ScoreRecord.of(score(model, split, WHOLE), public_name(split)))


def public_name(split: Split) -> str:
    """What a model's card calls the data: its folder's name, without the path."""
    source = Path(split.source)
    return source.resolve().name if source.exists() else "unnamed data"


def score(model: Model, split: Split, protocol: str, view: View = AS_TRAINED) -> Scores:
    """Classes are matched by name, and one that only one side knows counts as background."""
    count, ids = len(model.classes), class_ids(split, model.classes)
    if len(ids) == 1:
        raise ForesegError(
            f"{split.source} labels none of the model's classes: {', '.join(model.classes[1:])}."
        )
    if unknown := [name for index, name in enumerate(split.classes) if index not in ids]:
        say(f"Not in the model, so scored as background: {', '.join(unknown)}.")

    confusion = count_confusion(model.predictor, relabel(split, ids), count, view)
    return scores_of(model, confusion, split, protocol)


def scores_of(model: Model, confusion: Confusion, split: Split, protocol: str) -> Scores:
    confusion, labelled = confusion.copy(), class_ids(split, model.classes).values()
    if unlabelled := sorted(set(range(len(confusion))) - set(labelled)):
        # Where the data does not label a class, finding it in the background is no mistake.
        confusion[BACKGROUND, BACKGROUND] += confusion[BACKGROUND, unlabelled].sum()
        confusion[BACKGROUND, unlabelled] = 0
    first_step = 1 + len(model.description.lineage[0].added)
    return Scores(tuple(model.classes), confusion, first_step, protocol, len(split.samples))


def count_confusion(
    predictor: Predictor, samples: Sequence[Sample], classes: int, view: View = AS_TRAINED
) -> Confusion:
    """Over all ranks, of samples whose masks hold the predictor's class ids."""

    def compare(sample: Sample, prediction: Mask) -> Confusion:
        return count_pixels(sample.read_mask(), prediction, classes)

    predicted = predictor.map(samples, lambda s: s.read_image(), compare, view)
    counts = track(predicted, "Scoring", len(samples) // ranks.count())
    return np.sum(ranks.gather(sum(counts, np.zeros((classes, classes), np.int64))), axis=0)


def centre_crops(samples: Sequence[Sample], crop: int) -> tuple[Sample, ...]:
    """The paper's view of test images: the short side resized to `crop`, then the middle square."""

    def view(pixels: np.ndarray) -> np.ndarray:
        height, width = size = scaled(pixels.shape, crop / min(pixels.shape[:2]))
        resized = resize_image(pixels, size) if pixels.ndim == 3 else resize_map(pixels, size)
        top, left = (height - crop) // 2, (width - crop) // 2
        return resized[top : top + crop, left : left + crop]

    def cropped(sample: Sample) -> Sample:
        return replace(
            sample,
            read_image=lambda: view(sample.read_image()),
            read_mask=lambda: view(sample.read_mask()),
        )

    return tuple(map(cropped, samples))

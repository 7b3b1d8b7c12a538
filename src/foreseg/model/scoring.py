"""Evaluating a model on labelled images."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import filterfalse

import numpy as np

from foreseg.data import Data, open_for_testing
from foreseg.data.config import CONFIG_FILE
from foreseg.data.findings import counted
from foreseg.data.names import is_freed, loose_key
from foreseg.data.resizing import resize_image, resize_map, scaled
from foreseg.data.sample import BACKGROUND, Mask, Sample, Split
from foreseg.data.scenario import class_ids, relabel
from foreseg.engine.inference import AS_TRAINED, Predictor
from foreseg.engine.metrics import Confusion, Scores, count_pixels
from foreseg.engine.tiling import InferenceScale
from foreseg.errors import ForesegError
from foreseg.model.description import ModelDescription, ScoreRecord
from foreseg.model.folder import Model
from foreseg.runtime import distributed
from foreseg.runtime.console import log, track
from foreseg.runtime.paths import public_name

WHOLE = "whole images"


def with_scores(model: Model, data: Data) -> ModelDescription:
    """The model's description, with its scores on the images of `data` that are for testing."""
    split = without_trained(model, open_for_testing(data, conversion=model.conversion))
    scores = without_freed(score(model, split, WHOLE))
    return model.description.scored(ScoreRecord.of(scores, public_name(split.source)))


def trained_images(model: Model) -> set[str]:
    """The digests of the images that went into the model, as far as it lists them."""
    return {image.digest for step in model.read_image_list() for image in step or ()}


def without_trained(model: Model, split: Split) -> Split:
    """`split` without the model's training images, unless it has no others. The user is told."""
    trained = trained_images(model)
    unseen = tuple(sample for sample in split.samples if sample.image_digest not in trained)
    if seen := len(split.samples) - len(unseen):
        if not unseen:
            log.warning("The model was trained on all of these images, which inflates its scores.")
            return split
        log.warning(f"Not scored, since the model was trained on them: {counted(seen, 'image')}.")
    return replace(split, samples=unseen)


def protocol_name(tile: int | str | None, scale: float) -> str:
    """How whole images were evaluated, such as "whole images, at scale 2"."""
    parts = [WHOLE]
    if tile:
        parts.append(f"in tiles of {tile}")
    if scale != 1:
        parts.append(f"at scale {scale:g}")
    return ", ".join(parts)


def score(model: Model, split: Split, protocol: str, view: InferenceScale = AS_TRAINED) -> Scores:
    """Classes are matched by name. One that the model or the data lacks counts as background."""
    count, ids = len(model.classes), class_ids(split, model.classes)
    hint = renaming_hint(model, split, range(1, count))
    if len(ids) == 1:
        names = ", ".join(filterfalse(is_freed, model.classes[1:]))
        raise ForesegError(
            f"{split.source} labels none of the model's classes: {names}. {hint}".strip()
        )
    if unknown := [n for i, n in enumerate(split.classes) if i not in ids and not is_freed(n)]:
        log.warning(f"Not in the model, so scored as background: {', '.join(unknown)}.")
    if hint:
        log.warning(hint)

    confusion = count_confusion(model.predictor, relabel(split, ids), count, view)
    return scores_of(model, confusion, split, protocol)


def renaming_hint(model: Model, split: Split, among: Collection[int]) -> str:
    """What to do if `split` labels any of the classes `among` by a name from before an edit."""
    earlier, current = model.description.earlier_names(), class_ids(split, model.classes)
    ids = {loose_key(name): class_id for name, class_id in earlier.items() if class_id in among}
    renames = {
        name: model.classes[ids[loose_key(name)]]
        for index, name in enumerate(split.classes)
        if index not in current and loose_key(name) in ids and not is_freed(name)
    }
    if not renames:
        return ""
    return (
        f"{split.source} uses names from before an edit. To match them, put this in its "
        f"{CONFIG_FILE}: rename: {json.dumps(renames, ensure_ascii=False)}"
    )


def scores_of(model: Model, confusion: Confusion, split: Split, protocol: str) -> Scores:
    confusion, labelled = confusion.copy(), class_ids(split, model.classes).values()
    if unlabelled := sorted(set(range(len(confusion))) - set(labelled)):
        # Where the data does not label a class, finding it in the background is no mistake.
        confusion[BACKGROUND, BACKGROUND] += confusion[BACKGROUND, unlabelled].sum()
        confusion[BACKGROUND, unlabelled] = 0
    first_step = 1 + len(model.description.lineage[0].added)
    return Scores(tuple(model.classes), confusion, first_step, protocol, len(split.samples))


def without_freed(scores: Scores) -> Scores:
    """`scores` without the ids that an edit freed. No pixel has them."""
    kept = [class_id for class_id, name in enumerate(scores.classes) if not is_freed(name)]
    return replace(
        scores,
        classes=tuple(scores.classes[class_id] for class_id in kept),
        confusion=scores.confusion[np.ix_(kept, kept)],
        old_classes=sum(class_id < scores.old_classes for class_id in kept),
    )


def count_confusion(
    predictor: Predictor, samples: Sequence[Sample], classes: int, view: InferenceScale = AS_TRAINED
) -> Confusion:
    """The confusion matrix, summed over all ranks. The masks hold the predictor's class ids."""

    def compare(sample: Sample, prediction: Mask) -> Confusion:
        return count_pixels(sample.read_mask(), prediction, classes)

    predicted = predictor.map(samples, lambda s: s.read_image(), compare, view)
    total = np.zeros((classes, classes), np.int64)
    for counts in track(predicted, "Evaluating", len(samples) // distributed.world_size()):
        total += counts
    return np.sum(distributed.gather(total), axis=0)


def centre_crops(samples: Sequence[Sample], crop: int) -> tuple[Sample, ...]:
    """The paper's test transform: resize the short side to `crop`, then take a centre crop."""

    def transform(pixels: np.ndarray) -> np.ndarray:
        height, width = size = scaled(pixels.shape, crop / min(pixels.shape[:2]))
        resized = resize_image(pixels, size) if pixels.ndim == 3 else resize_map(pixels, size)
        top, left = (height - crop) // 2, (width - crop) // 2
        return resized[top : top + crop, left : left + crop]

    def cropped(sample: Sample) -> Sample:
        return replace(
            sample,
            read_image=lambda: transform(sample.read_image()),
            read_mask=lambda: transform(sample.read_mask()),
        )

    return tuple(map(cropped, samples))

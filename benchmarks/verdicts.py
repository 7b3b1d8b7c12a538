"""How often the verdict of `add`, from the new images alone, agrees with fully labelled images.

    python benchmarks/verdicts.py DATA OUT --new NAMES --parts NAMES [--every 1] [--hold-out]

A first model learns all classes but the `--new` ones, from half of the training images. Each add
teaches it one class under `--max-drop 5 --min-iou 30`. An add is truly good if, on `val`, no old
class loses more than 5 points of IoU and the new class reaches 30. Otherwise it is bad.

Each new class is added from 3 and from 8 other images, and from 5 whose masks are spoilt.
For each of the old classes `--parts`, a new class is labelled over the upper half of its pixels,
in 12 of the first step's images.
With `--hold-out`, the truth comes from training images that no step saw. Tune only with that.
"""

import io
import json
import random
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
from harness import parser_for, write_table
from scipy import ndimage
from steps import part

import foreseg
from foreseg.data import IGNORE, Sample, Split, hold_out, open_split
from foreseg.data.scenario import class_ids, find_classes, relabel, with_classes
from foreseg.engine.metrics import count_pixels, iou_per_class
from foreseg.model.paired import predict_together
from foreseg.model.verdict import Verdict
from foreseg.runtime.cache import digest
from foreseg.runtime.console import track

MAX_DROP, MIN_IOU = 5, 30
Redraw = Callable[[np.ndarray], np.ndarray]


def boxes(region: np.ndarray) -> np.ndarray:
    filled = np.zeros_like(region)
    for box in ndimage.find_objects(ndimage.label(region)[0]):
        filled[box] = True
    return filled


def upper_half(region: np.ndarray) -> np.ndarray:
    return region & (region.sum(1).cumsum() <= region.sum() / 2)[:, None]


SPOILT: dict[str, Redraw] = {
    "upside down": lambda region: region[::-1, ::-1],
    "boxes": boxes,
    "loose outlines": lambda region: ndimage.maximum_filter(region, 17),
}


class Case(NamedTuple):
    kind: str
    name: str
    data: Split
    index: int
    truth: Redraw = np.asarray
    """The class's true pixels, from those of the data's class `index`."""


def labelled(split: Split, name: str, index: int, samples, redraw=np.asarray) -> Split:
    """`samples` with one class, `name`, whose masks are `redraw` of those of the class `index`."""

    def relabelled(sample: Sample) -> Sample:
        truth = sample.read_mask()
        mask = redraw(truth == index).astype(np.int16)
        mask[(truth == IGNORE) & (mask == 0)] = IGNORE
        present = frozenset([1] if mask.max() > 0 else [])
        return replace(
            sample, read_mask=mask.copy, present=present, mask_digest=digest(mask.tobytes())
        )

    return replace(split, classes=("background", name), samples=tuple(map(relabelled, samples)))


def cases(options, split: Split, seen, unseen) -> Iterator[Case]:
    rng = random.Random(options.hold_out)

    def drawn(name: str, index: int, count: int, redraw=np.asarray, among=unseen) -> Split:
        shown = with_classes([index], among)
        return labelled(split, name, index, rng.sample(shown, min(count, len(shown))), redraw)

    for index, spoilt in zip(find_classes(options.new, split), cycle(SPOILT)):
        name = split.classes[index]
        for count in 3, 8:
            yield Case(f"right, {count} images", name, drawn(name, index, count), index)
        yield Case(spoilt, name, drawn(name, index, 5, SPOILT[spoilt]), index)
    for index in find_classes(options.parts, split):
        name = f"top of {split.classes[index]}"
        data = drawn(name, index, 12, upper_half, seen)
        yield Case("over half of an old class", name, data, index, upper_half)


def verdict_on(first, case: Case, out) -> Verdict:
    try:
        with redirect_stdout(io.StringIO()):
            return foreseg.add(first, case.data, out, max_drop=MAX_DROP, min_iou=MIN_IOU).verdict
    except foreseg.GateError as error:
        return error.verdict


def truths_of(first, adds: list[Case], verdicts: list[Verdict], val: Split) -> list[dict]:
    """Each add's largest drop and new IoU on `val`, from one pass of the backbone."""
    models = [foreseg.Model(folder) for folder in (first, *(v.model for v in verdicts))]
    names, new = models[0].classes, len(models[0].classes)
    old_labels = relabel(val, class_ids(val, names))
    old, added = np.zeros((len(models), new + 1, new + 1), int), np.zeros((len(adds), 2, 2), int)
    for n, masks in track(predict_together(models, val.samples), "Scoring", len(val.samples)):
        labels, old_truth = val.samples[n].read_mask(), old_labels[n].read_mask()
        old += [count_pixels(old_truth, mask, new + 1) for mask in masks]
        for case, mask, confusion in zip(adds, masks[1:], added, strict=True):
            truth = np.where(labels == IGNORE, IGNORE, case.truth(labels == case.index))
            confusion += count_pixels(truth, mask == new, 2)
    before, *afters = map(iou_per_class, old)
    truths = []
    for after, confusion in zip(afters, added, strict=True):
        drop, c = max((before[c] - after[c], c) for c in range(1, new) if before[c] is not None)
        iou = iou_per_class(confusion)[1]
        good = None if iou is None else drop <= MAX_DROP and iou >= MIN_IOU
        truths.append({"good": good, "iou": iou, "drop": drop, "harmed": names[c]})
    return truths


def main() -> None:
    parser = parser_for(__doc__, "data", "out")
    parser.add_argument("--new", required=True, help="the new classes, with commas between")
    parser.add_argument("--parts", required=True, help="old classes, with commas between")
    parser.add_argument("--every", type=int, default=1, help="score every so many images")
    parser.add_argument("--hold-out", action="store_true", help="take the truth from train")
    options = parser.parse_args()
    split = open_split(options.data, "train")
    seen, rest = hold_out(split.samples, 0.5)
    new = find_classes(options.new, split)
    old = [name for index, name in enumerate(split.classes) if index and index not in new]
    first = foreseg.train(part(split, seen), options.out / "first", classes=old)
    adds = list(cases(options, split, seen, rest))
    shutil.rmtree(options.out / "adds", ignore_errors=True)
    verdicts = [verdict_on(first, c, options.out / "adds" / str(n)) for n, c in enumerate(adds)]

    val = open_split(options.data, "val")
    if options.hold_out:
        used = {sample.name for case in adds for sample in case.data.samples}
        val = part(split, (sample for sample in rest if sample.name not in used))
    val = part(val, val.samples[:: options.every])
    truths = truths_of(first, adds, verdicts, val)
    details = [
        {"kind": case.kind, "class": case.name, "truth": truth, "verdict": verdict.model_dump()}
        for case, truth, verdict in zip(adds, truths, verdicts, strict=True)
    ]
    (options.out / "adds.json").write_text(json.dumps(details, indent=2, default=str))

    counts: Counter = Counter()
    for case, truth, verdict in zip(adds, truths, verdicts, strict=True):
        if truth["good"] is None:  # a hold-out may have no image of the class left
            continue
        outcome = (
            f"{'good' if truth['good'] else 'bad'}, {'passed' if verdict.passed else 'rejected'}"
        )
        counts.update([(case.kind, outcome), ("all", outcome)])
    outcomes = "good, passed", "good, rejected", "bad, passed", "bad, rejected"
    kinds = [*dict.fromkeys(kind for kind, _ in counts if kind != "all"), "all"]
    rows = [{"masks": kind} | {o: counts[kind, o] for o in outcomes} for kind in kinds]
    for row in rows:
        right = row["good, passed"] + row["bad, rejected"]
        row["right, %"] = 100 * right / sum(row[outcome] for outcome in outcomes)
    judged = sum(counts["all", outcome] for outcome in outcomes)
    write_table(options, rows, note=f"{judged} adds. The truth is from {len(val.samples)} images.")


if __name__ == "__main__":
    main()

"""Works out what a step changes in the ledger, without running the backbone."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import torch
from torch import Tensor

from foreseg.data import Sample
from foreseg.data.resizing import Size
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.methods.parts.ridge.copies import find_originals, thumbnail
from foreseg.methods.parts.ridge.ledger import CellCounts, ImageRecord, cell_counts
from foreseg.methods.parts.ridge.sums import VOID
from foreseg.networks.frozen_vit import FrozenViT
from foreseg.runtime.cache import digest
from foreseg.runtime.distributed import map_shared


class Revision(NamedTuple):
    """One image's record `before` a step and `after` it. A new or a forgotten image lacks one."""

    sample: Sample
    before: ImageRecord | None
    after: ImageRecord | None

    def differences(self) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """The labels that leave the sums, and those that enter them."""
        old, new = (record.shares() if record else {} for record in (self.before, self.after))
        same = {k for k in old.keys() & new.keys() if old[k].equal(new[k])}
        return {k: old[k] for k in old.keys() - same}, {k: new[k] for k in new.keys() - same}

    @property
    def needs_features(self) -> bool:
        return not (self.before and self.before.entries and self.after) or any(self.differences())

    @property
    def is_idle(self) -> bool:
        if not (self.before and self.after) or self.needs_features:
            return False
        was, now = self.before, self.after
        return (was.annotated, was.rejected) == (now.annotated, now.rejected)


class Identified(NamedTuple):
    samples: list[Sample]
    """Identical files, whose masks may differ."""
    known: ImageRecord | None
    record: ImageRecord
    """`known`, with what it lacked of this file; or a new record with no labels."""


def identify(
    samples: Sequence[Sample], ledger: Mapping[str, ImageRecord], network: FrozenViT, copies: bool
) -> list[Identified]:
    """Each distinct file among `samples`, with the record of it or, with `copies`, its original."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.image_digest].append(sample)
    known = {key: record for record in ledger.values() for key in record.digests}

    def describe(key: str) -> tuple[str, ImageRecord]:
        image, name = groups[key][0].read_image(), PurePosixPath(groups[key][0].name)
        height, width = network.input_size(*image.shape[:2])
        return key, known.get(key, ImageRecord(digests=(key,))).changed(
            stem=digest(name.stem),
            series=digest(re.sub(r"\d+", "", name.stem)),
            thumbnail=thumbnail(image),
            converted=digest(image.tobytes()) if groups[key][0].conversion else "",
            grid=(height // network.patch, width // network.patch),
        )

    _check_conversions([same[0] for same in groups.values()], known)
    unread = [key for key in groups if not (key in known and known[key].thumbnail)]
    records = known | dict(map_shared(describe, unread, "Reading images"))
    new = [key for key in groups if copies and key not in known]
    others = [r for r in ledger.values() if r.thumbnail and groups.keys().isdisjoint(r.digests)]
    for index, original in find_originals([records[key] for key in new], others).items():
        key = new[index]
        known[key] = others[original]
        records[key] = known[key].changed(digests=(*known[key].digests, key))
    # Known copies of one image are one image, also when they come together.
    images: dict[str, Identified] = {}
    for key, same in groups.items():
        image = Identified([], known.get(key), records[key])
        images.setdefault(records[key].digests[0], image).samples.extend(same)
    return list(images.values())


def _check_conversions(samples: Sequence[Sample], known: Mapping[str, ImageRecord]) -> None:
    """Only the features that went into the sums can be taken out of them again."""
    learned = {r.digests[0]: r.converted for r in known.values() if r.converted}
    for sample in samples:
        before = learned.get(sample.image_digest)
        if before and before != digest(sample.read_image().tobytes()):
            raise ForesegError(
                f"The model learned {sample.name} with another `value_range` or other `bands`. "
                "Give those in a foreseg.yaml with the images."
            )


def revise(
    images: Sequence[Identified],
    step: Step,
    absent: frozenset[int],
    unlocked: frozenset[int],
    carved: Sequence[int],
) -> list[Revision]:
    """Replace, in each image, the labels of the step's classes with the step's own.

    A new image is known to lack the `absent` classes. The `unlocked` ones are summed afresh.
    `carved[k]` is the class that k was split off from, or 0.
    """
    labelled = frozenset(step.labelled)
    old_classes = frozenset(k for k in labelled if k < step.old_classes)
    only_negatives = not any(sample.present for sample in step.samples)

    def revised(image: Identified) -> ImageRecord:
        record, earlier = image.record, image.record.labels
        replaced = {k: counts for k, counts in earlier.items() if k in labelled}
        given = _union(dict(replaced) if step.from_clusters else {}, image.samples, record.grid)
        if image.known and (step.preparing or not record.annotated <= labelled | absent):
            given[VOID] = _shared_void(earlier.get(VOID), given.get(VOID), replaced.values())
        kept = {k: counts for k, counts in earlier.items() if k not in labelled | {VOID}}
        # The latest labels come first, but a class never covers one that was split off from it.
        parts = {k: kept[k] for k in sorted(kept, reverse=True) if carved[k] in labelled}
        if any(sample.present for sample in image.samples):
            rejected = record.rejected - given.keys()
        elif only_negatives:
            rejected = record.rejected | labelled
        else:  # a mask that is corrected to an empty one, among others, is no hard negative
            rejected = record.rejected | (old_classes - record.annotated)
        return record.with_labels(parts | given | kept).changed(
            annotated=record.annotated | labelled | (frozenset() if image.known else absent),
            rejected=rejected,
            locked=record.locked - unlocked,
        )

    afters = map_shared(revised, images, "Reading masks")
    return [Revision(i.samples[0], i.known, after) for i, after in zip(images, afters, strict=True)]


def _shared_void(
    earlier: Tensor | None, given: Tensor | None, replaced: Iterable[Tensor]
) -> Tensor:
    """The ignored pixels where other classes' masks stay: those, and any in a `replaced` mask."""
    void = torch.zeros((), dtype=torch.uint8) if earlier is None else earlier
    if given is not None:
        for counts in replaced:
            void = void.maximum(counts.minimum(given))
    return void


def _union(labels: CellCounts, samples: Sequence[Sample], grid: Size) -> CellCounts:
    for sample in samples:
        for index, counts in cell_counts(sample.read_mask(), grid, sample.present).items():
            labels[index] = counts.maximum(labels.get(index, counts))
    return labels

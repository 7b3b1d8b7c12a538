"""The rules that turn a step's tally into a verdict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from foreseg.data.findings import counted
from foreseg.data.names import is_freed
from foreseg.model.tally import Tally
from foreseg.model.verdict import ClassVerdict

NOT_LEARNED, COLLAPSED = 10.0, 30.0
"""The IoU and the drop that stand in for a limit that is not set."""
SPECK, LEAST_AREA = 0.0005, 0.01
"""Areas in images, summed over all of them. Less than the first does not show an unlabelled class,
and a loss is taken as a share of at least the second."""
REFIT = 0.25
"""A new fit changes its mind on up to this share of a class in a few images, for better or worse.
Where the model remembers its earlier images, those judge such changes."""
WELL_SHOWN = 10
"""So many labelled images that did not train a class judge it better than its remembered ones."""
MANY_OBJECTS = 30
"""A class with fewer objects may lose none. One with more may lose `max_drop` percent of them."""
TINY = 0.0025
"""Of an image: two or three of the default network's patches."""


@dataclass
class Judge:
    """Judges the classes `names`, of which the step had examples of those `taught`."""

    names: Sequence[str]
    tally: Tally
    taught: Sequence[int] = ()
    remembered_drops: Mapping[int, float] = field(default_factory=dict)

    @cached_property
    def classes(self) -> dict[int, ClassVerdict]:
        return {c: self._figures(c) for c, n in enumerate(self.names) if c and not is_freed(n)}

    @property
    def unjudged(self) -> list[int]:
        """The old classes that the images neither label nor seem to show."""
        return [c for c, row in self.classes.items() if not row.is_new and row.drop is None]

    def problems(self, max_drop: float | None, min_iou: float | None) -> list[str]:
        """What is wrong, by these limits or else by `NOT_LEARNED` and `COLLAPSED`."""
        old = [c for c, row in self.classes.items() if not row.is_new]
        new = [c for c, row in self.classes.items() if row.is_new]
        if min_iou and not new:
            new = list(self.taught)
        found = [text for c in new for text in self._learning_problems(c, min_iou)]
        found += [text for c in old for text in self._forgetting_problems(c, max_drop)]
        if max_drop is not None and old == self.unjudged:
            found.append(
                "No old class could be judged: these images seem to show none. Give some that do "
                "as --test."
            )
        return found

    def training_iou(self, c: int) -> float | None:
        """On the images that trained the class. It flatters, and so can only condemn."""
        return _iou(self.tally.trained[1, :, c])

    def _figures(self, c: int) -> ClassVerdict:
        tally, is_new = self.tally, c >= self.tally.old_classes
        before, after = tally.scored[..., c]
        right, true, predicted = after.tolist()
        row = ClassVerdict(is_new=is_new, iou=_iou(after))
        if true:
            row.precision, row.recall = 100 * right / max(1, predicted), 100 * right / true
        if not is_new:
            row.iou_before, row.drop = _iou(before), self._drop(c)
            # Where the step labels a class, it may be correcting the earlier masks.
            if c not in self.taught and tally.scoring_images[c] < WELL_SHOWN:
                row.remembered_drop = self.remembered_drops.get(c)
            row.objects = int(tally.objects[c])
            row.objects_lost = sum(lost.old_class == c for lost in tally.lost_objects)
            shares = 100 * tally.moves[c] / max(1, tally.moves[c].sum())
            takers = [t for t in np.argsort(-shares).tolist() if t != c and shares[t] >= 1]
            row.lost_to = {self.names[t]: float(shares[t]) for t in takers[:3]}
        return row

    def _drop(self, c: int) -> float | None:
        tally = self.tally
        for counts in tally.scored, tally.trained:
            before, after = map(_iou, counts[..., c])
            if before is not None and after is not None:
                return before - after
        before, after = tally.kept[c].sum(), tally.kept[:, c].sum()
        union = before + after - tally.kept[c, c]
        if c in tally.negatives or (before < SPECK and union < LEAST_AREA):
            return None
        net_loss = tally.kept[c, : tally.old_classes].sum() - after
        is_refit = c in self.remembered_drops and net_loss < REFIT * max(before, LEAST_AREA)
        return float(100 * (tally.taken if is_refit else tally.changed)[c] / max(union, LEAST_AREA))

    def _learning_problems(self, c: int, min_iou: float | None) -> Iterator[str]:
        name, iou = self.names[c], self.classes[c].iou
        least = NOT_LEARNED if min_iou is None else min_iou
        if iou is None and min_iou:
            yield (
                f"There is no estimate of {name}'s IoU to hold against --min-iou. Give labelled "
                "images that did not train it as --test."
            )
        elif iou is None and (own := self.training_iou(c)) is not None and own < least:
            cause = self._why_unlearned(c, self.tally.trained[1, :, c])
            yield f"{name} was not learned, even in its training images. {cause}"
        elif iou is not None and iou < least:
            what = "was not learned" if iou < NOT_LEARNED else "was learned too poorly"
            cause = self._why_unlearned(c, self.tally.scored[1, :, c])
            yield f"{name} {what}: its IoU is {iou:.1f}, under {least:g}. {cause}"

    def _why_unlearned(self, c: int, counts: np.ndarray) -> str:
        tally, (_, true, predicted) = self.tally, counts
        area, called = tally.label_areas[c] / tally.images[c], tally.confusion[c].argmax()
        if area < TINY:
            return f"It fills only {area:.2%} of an image, so try closer crops."
        if predicted > 2 * true:
            return (
                "It takes much that is not labelled as it. Label every object of it, and add "
                "images of what it is mistaken for."
            )
        if 0 < called < tally.old_classes and 2 * tally.confusion[c, called] > true:
            return (
                f"Most of it is still taken for {self.names[called]}. If it is a part of that, "
                "give --carved. Otherwise check the masks, or add images."
            )
        return "Its masks may not fit the images (see `foreseg check`), or it needs more images."

    def _forgetting_problems(self, c: int, max_drop: float | None) -> Iterator[str]:
        name, row = self.names[c], self.classes[c]
        most = COLLAPSED if max_drop is None else max_drop
        what = "collapsed: it dropped" if max_drop is None else "dropped"
        lost = [each for each in self.tally.lost_objects if each.old_class == c]
        tolerated = most / 100 * row.objects if row.objects >= MANY_OBJECTS else 0
        if (row.drop or 0) > most:
            cause = self._why_dropped(c)
            yield f"{name} {what} by {row.drop:.1f} points, more than {most:g}. {cause}"
        elif (row.remembered_drop or 0) > most:
            yield (
                f"{name} {what} by {row.remembered_drop:.1f} points on what the model keeps of "
                f"its earlier images, more than {most:g}. A new class probably looks like it: if "
                "that is a part of it, give --carved."
            )
        elif max_drop is not None and len(lost) > tolerated and (worst := max(lost)).share > most:
            yield (
                f"{name} lost {len(lost)} of its {counted(row.objects, 'object')}: "
                f"{self.names[worst.taker]} took {worst.share:.0f}% of one. Add images in which "
                f"{name} is not labelled as that."
            )

    def _why_dropped(self, c: int) -> str:
        kept = self.tally.kept
        losses = np.where(np.arange(len(kept)) == c, 0, kept[c])
        if kept[:, c].sum() > kept[c].sum():
            return "It now takes pixels that were not its own."
        if (taker := int(losses.argmax())) >= self.tally.old_classes:
            return (
                f"It lost most to {self.names[taker]}. If that is meant, or the old model "
                f"mistook one for the other, give --carved."
            )
        return (
            f"It lost most to {self.names[taker]}, as happens when it lies unlabelled in the new "
            "images or the method forgets."
        )


def _iou(counts: np.ndarray) -> float | None:
    right, true, predicted = counts.tolist()
    return 100 * right / (true + predicted - right) if true else None

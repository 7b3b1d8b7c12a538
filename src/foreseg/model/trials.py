"""Chooses the images on which a step is judged, and predicts them before and after it.

No image scores a class that it trained. Where too few others show a class, `closed-form` is solved
again without some of its training images at a time.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from foreseg.data import Mask, Sample, Split, hold_out
from foreseg.data.scenario import class_ids, present_classes, relabel
from foreseg.methods.closed_form import ClosedForm, ClosedFormSettings
from foreseg.methods.parts.ridge.checks import Remembered, StepChecks
from foreseg.methods.parts.ridge.state import RidgeState
from foreseg.model.folder import Model
from foreseg.model.paired import predict_both
from foreseg.model.scoring import trained_images
from foreseg.networks.frozen_vit import FrozenViT

REVIEWED_IMAGES = 100
"""About this many images are compared at most, unless a limit or test data is given."""
FEW_IMAGES = 5
FOLDS, FOLDED_IMAGES = 5, 30


class Trial(NamedTuple):
    """One image, with both models' masks. All masks hold the new model's class ids."""

    sample: Sample
    before: Mask
    after: Mask
    labelled: frozenset[int]
    """The classes of which its mask shows every object."""
    trained: frozenset[int]
    """The classes that it trained, in either model."""


def sample_for_review(samples: Sequence[Sample], most: int = REVIEWED_IMAGES) -> tuple[Sample, ...]:
    """About `most` samples, of which up to half are reserved for labelled ones."""

    def about(count: int, among: Sequence[Sample]) -> tuple[Sample, ...]:
        return hold_out(among, count / len(among))[1] if len(among) > count else tuple(among)

    labelled, others = [s for s in samples if s.present], [s for s in samples if not s.present]
    count = min(len(labelled), max(most // 2, most - len(others)))
    return about(count, labelled) + about(most - count, others)


def in_folds(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Each kind of image spread over the folds, with neighbours such as video frames together."""
    files: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        files[sample.image_digest].append(sample)
    kinds = defaultdict(list)
    for same in files.values():
        kinds[tuple(sorted(same[0].present))].append(same)
    folds: list[list[Sample]] = [[] for _ in range(FOLDS)]
    first = 0
    for _, kind in sorted(kinds.items()):
        count = min(FOLDS, len(kind))
        for number, same in enumerate(kind):
            folds[(first + number * count // len(kind)) % FOLDS] += same
        first += count
    return [fold for fold in folds if fold]


class Trials:
    """The trials of a step that had examples of the classes `taught` in `train`.

    They come from `test`. Without it, or if it lacks a new class, they come from `val`, and then
    from `train`. If the masks of those two are `model_labelled`, they score no class.
    """

    def __init__(
        self,
        before: Model,
        after: Model,
        train: Split,
        val: Split,
        test: Split | None,
        taught: Sequence[int],
        *,
        model_labelled: bool = False,
    ) -> None:
        self.before, self.after, self.taught = before, after, taught
        self.model_labelled = model_labelled and test is None
        self.old = frozenset(range(len(before.classes)))
        self.new = frozenset(range(len(self.old), len(after.classes)))
        self.known = trained_images(before)
        self.trained = {sample.image_digest for sample in train.samples}
        self.source = test or val
        self.labelled: dict[Sample, frozenset[int]] = {}
        self.unseen: tuple[Sample, ...] = ()
        """The images of `source` that did not train the step."""
        self.extra: tuple[Sample, ...] = ()
        """Those of `val`, if they are needed besides."""
        self.left_out: tuple[Sample, ...] = ()
        """Training images, each of which is predicted by the step without it."""
        self.seen: tuple[Sample, ...] = ()
        """Training images that the new model itself predicts, for want of any other."""

        spare = self._renumbered(train, taught).samples
        given = self._renumbered(self.source, () if test else taught)
        if self.model_labelled:
            self.seen, self.labelled = given.samples, dict.fromkeys(given.samples, self.new)
            return
        self.unseen = self._unseen(given)
        if test and (model_labelled or self.new <= present_classes(given)):
            spare = tuple(s for s in given.samples if s.image_digest in self.trained)
        elif test:
            tested = {sample.image_digest for sample in self.unseen}
            others = self._unseen(self._renumbered(val, taught))
            self.extra = sample_for_review([s for s in others if s.image_digest not in tested])
        self._fill_from(spare)

    def __len__(self) -> int:
        return sum(map(len, (self.unseen, self.extra, self.left_out, self.seen)))

    def __iter__(self) -> Iterator[Trial]:
        """This rank's share of the trials."""
        if samples := self.unseen + self.extra + self.seen:
            for index, before, after in predict_both(self.before, self.after, samples):
                sample = samples[index]
                trained = self.old | self.new if self.seen else self._trained(sample)
                yield Trial(sample, before, after, self.labelled[sample], trained)
        if self.left_out:
            settings = self.after.settings
            assert self._checks
            assert isinstance(settings, ClosedFormSettings)
            folds, ridges = in_folds(self.left_out), (settings.ridge, settings.few_shot_ridge)
            with (hardware := self.after.hardware).in_use():
                for sample, before, after, unlearned in self._checks.left_out(
                    folds, ridges, hardware
                ):
                    labelled = self.labelled[sample] - unlearned
                    yield Trial(sample, before, after, labelled, self._trained(sample))

    @cached_property
    def remembered(self) -> Remembered:
        return self._checks.remembered() if self._checks else Remembered()

    @cached_property
    def _checks(self) -> StepChecks | None:
        models = self.before, self.after
        if any(model.description.method != ClosedForm.name for model in models):
            return None
        network, device = self.after.read_network(), self.after.hardware.device
        assert isinstance(network, FrozenViT)
        before, after = (
            RidgeState.load(model.read("state"), network.width, len(model.classes), device)
            for model in models
        )
        return StepChecks(
            before, self.before.read_network().get_parameter("votes").data, after, network
        )

    def _fill_from(self, training_images: Sequence[Sample]) -> None:
        """Use `training_images` where too few others show a class, or there are none."""
        others = self.unseen + self.extra
        is_scarce = any(sum(c in s.present for s in others) < FEW_IMAGES for c in self.taught)
        if is_scarce and len(self.trained) > 1 and self._checks:
            self.left_out = sample_for_review(training_images, FOLDED_IMAGES)
        elif not others:
            self.seen = sample_for_review(training_images)

    def _renumbered(self, split: Split, taught: Collection[int]) -> Split:
        """`split` with the model's ids. It labels the classes `taught` and those that it shows."""
        split = replace(split, samples=relabel(split, class_ids(split, self.after.classes)))
        self.labelled |= dict.fromkeys(split.samples, frozenset({*taught, *present_classes(split)}))
        return split

    def _unseen(self, split: Split) -> tuple[Sample, ...]:
        """Without the step's training images, nor the parent's unless those are most of them."""
        samples = tuple(s for s in split.samples if s.image_digest not in self.trained)
        fresh = tuple(s for s in samples if s.image_digest not in self.known)
        return fresh if 2 * len(fresh) >= len(samples) else samples

    def _trained(self, sample: Sample) -> frozenset[int]:
        return self.old if sample.image_digest in self.known else frozenset()

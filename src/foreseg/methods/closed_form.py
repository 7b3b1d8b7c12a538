"""The paper's limit case: the features are learned so well ahead that a class needs no training.

The backbone is frozen, and the classifier is a ridge regression, solved from sums over all images
so far. A codebook of their segments lets each class claim what lay unlabelled in other steps.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import nn

from foreseg.configuration import PRESETS, look_up
from foreseg.data.findings import counted, some
from foreseg.errors import ForesegError, NothingToLearnError
from foreseg.methods.base import Method, Tensors
from foreseg.methods.parts.ridge import features
from foreseg.methods.parts.ridge.classifier import solve
from foreseg.methods.parts.ridge.revisions import Identified, Revision, identify, revise
from foreseg.methods.parts.ridge.state import RidgeState
from foreseg.methods.parts.ridge.update import Updater
from foreseg.networks.base import FrozenCopy
from foreseg.networks.frozen_vit import FrozenViT, FrozenViTSettings
from foreseg.runtime.console import log
from foreseg.settings import Scope


class ClosedFormSettings(FrozenViTSettings):
    old_classes: Annotated[Literal["unlabelled", "absent"], Scope.ONCE] = "unlabelled"
    """Whether old objects may lie unlabelled in images that the model has not seen."""
    new_classes: Annotated[Literal["unlabelled", "absent"], Scope.ONCE] = "unlabelled"
    """Whether new objects may lie unlabelled in earlier images that this step does not label."""
    match_copies: Annotated[bool, Scope.LATER] = True
    """Whether a file that looks like a known image, saved again or resized, is that image."""
    ridge: PositiveFloat = 1e-3
    few_shot_ridge: NonNegativeFloat = 40.0


class ClosedForm(Method):
    """A frozen vision transformer, and a classifier that is solved again in every step."""

    name = "closed-form"
    schema = ClosedFormSettings
    network_type = FrozenViT
    slow_to_score = True
    revision = 2
    network: FrozenViT
    settings: ClosedFormSettings

    @classmethod
    def defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        look_up("preset", preset, PRESETS)
        return {}

    @torch.no_grad()
    def learn(self, state: Tensors) -> dict[str, Tensors]:
        step, settings, memory = self.step, self.settings, self._load(state)
        added = range(max(1, step.old_classes), step.classes)
        records = memory.ledger.values()
        is_prepared = any(r.entries and (r.locked or not r.annotated) for r in records)
        has_gaps = any(not record.entries for record in records) or not len(memory.codebook.areas)
        if added and not step.is_first and has_gaps and not is_prepared:
            log.warning(
                "Format version 1 kept no codebook of this model's old images. If they show a new "
                "class, it is learned far better after `foreseg prepare MODEL OLD_IMAGES`."
            )
        if settings.new_classes == "absent":
            memory.rule_out(list(added))
        for new, old in step.carved.items():
            memory.carved[new] = old
        images = identify(step.samples, memory.ledger, self.network, settings.match_copies)
        absent = range(1, step.old_classes) if settings.old_classes == "absent" else ()
        unlocked = self._unlocked(memory, images)
        revisions = revise(images, step, frozenset(absent), unlocked, memory.carved.tolist())
        if step.same_settings and not added and all(revision.is_idle for revision in revisions):
            raise NothingToLearnError
        self._report(revisions)
        self._updater(memory).apply(revisions, unlocked)
        features.CACHE.trim()
        return {"state": self._solve(memory)}

    @torch.no_grad()
    def edit(self, state: Tensors, table: Sequence[int]) -> tuple[Tensors, set[str]]:
        memory = self._load(state)
        images = identify(self.step.samples, memory.ledger, self.network, copies=True)
        revisions = [Revision(i.samples[0], i.known, None) for i in images if i.known]
        self._check_forgettable(memory, images)
        self._updater(memory).apply(revisions)
        forgotten = {key for image in images if image.known for key in image.record.digests}
        converted = {sample.pixels_digest for image in images for sample in image.samples}
        features.evict(self.network, forgotten | converted)
        if list(table) != list(range(len(table))):
            memory.regroup(table)
        return self._solve(memory), forgotten

    def _load(self, state: Tensors) -> RidgeState:
        step = self.step
        if not step.is_first and len(state.get("carved", ())) != step.old_classes:
            raise ForesegError(
                "The model's state.safetensors is empty or another model's, so its classes would "
                "be lost. Restore the model folder from a copy."
            )
        return RidgeState.load(state, self.network.width, step.classes, step.hardware.device)

    def _updater(self, memory: RidgeState) -> Updater:
        hardware = self.step.hardware
        return Updater(memory, FrozenCopy(self.network, hardware).network, hardware)

    def _solve(self, memory: RidgeState) -> Tensors:
        ridges = self.settings.ridge, self.settings.few_shot_ridge
        self.network.votes = nn.Parameter(
            solve(memory.sums, memory.codebook, memory.carved, *ridges)
        )
        return memory.tensors()

    def _unlocked(self, memory: RidgeState, images: Sequence[Identified]) -> frozenset[int]:
        """The step's classes from format version 1 whose every image is given again."""
        if self.step.from_clusters:
            return frozenset()
        given = {image.record.digests[0] for image in images}
        locked = {k for image in images for k in image.record.locked} & {*self.step.labelled}
        stuck: set[int] = set()
        for key, record in memory.ledger.items() if locked else ():
            if key not in given:
                stuck |= {*record.classes, *record.locked, *record.filled_in.unique().tolist()}
        if stuck := stuck & locked:
            log.warning(
                f"Format version 1 kept no masks, so images that it learned {self._names(stuck)} "
                "from keep their first ones. To correct a class, give all its images at once."
            )
        return frozenset(locked - stuck)

    def _report(self, revisions: Sequence[Revision]) -> None:
        known = [revision for revision in revisions if revision.before]
        if known:
            log.info(f"Already in the model: {counted(len(known), 'image')}.")
        if copies := [
            r.sample.name
            for r in known
            if r.before and r.after and r.after.digests != r.before.digests
        ]:
            log.warning(
                f"Taken for copies of images that the model knows: {some(copies)}. If they are "
                "other photographs, give --set match_copies=false."
            )
        labelled = set() if self.step.from_clusters else {*self.step.labelled}
        if corrected := [old for r in known if (old := r.differences()[0].keys() & labelled)]:
            log.warning(
                f"In {counted(len(corrected), 'image')}, these masks replace the earlier ones of "
                f"{self._names(set().union(*corrected))}."
            )

    def _check_forgettable(self, memory: RidgeState, images: Sequence[Identified]) -> None:
        unknown = [image.samples[0].name for image in images if not image.known]
        if images and len(unknown) == len(images):
            raise ForesegError(
                f"The model has no record of {some(unknown)}, so there is nothing to forget. "
                "`foreseg info --images` lists its images. A shared model keeps no such records."
            )
        if locked := [image.samples[0].name for image in images if image.record.locked]:
            raise ForesegError(
                f"Cannot forget {some(locked)}: format version 1 kept no record of what an image "
                "added. Train the model again without them."
            )
        if len(images) - len(unknown) >= memory.sums.images[0]:
            raise ForesegError("These are all of the model's images, so nothing would be left.")
        if copies := [
            i.samples[0].name
            for i in images
            if i.known and i.samples[0].image_digest != i.known.digests[0]
        ]:
            log.warning(
                f"Only the file that was given first erases an image exactly, not {some(copies)}."
            )
        if unknown:
            log.warning(f"Not in the model, so there is nothing to forget: {some(unknown)}.")

    def _names(self, classes: set[int]) -> str:
        return some(self.step.names[index] for index in sorted(classes))

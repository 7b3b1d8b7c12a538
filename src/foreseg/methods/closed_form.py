"""The paper's limit case: so much is learned ahead that a new class needs no training at all."""

from collections import defaultdict
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from foreseg import ranks
from foreseg.console import say, track
from foreseg.data import BACKGROUND, IGNORE, Sample
from foreseg.methods.base import Method, Tensors
from foreseg.networks.base import Frozen
from foreseg.networks.foundation import CELLS, Foundation, FoundationSettings
from foreseg.ridge import ledger
from foreseg.ridge.features import Encoded, encode_all
from foreseg.ridge.ledger import Entry, Ledger
from foreseg.ridge.sums import VOID, Sums, calibrate, solve
from foreseg.settings import Scope


class ClosedFormSettings(FoundationSettings):
    old_classes: Annotated[Literal["unlabelled", "absent"], Scope.ONCE] = "unlabelled"
    """Whether old objects may lie unlabelled in images that the model has not seen."""
    ridge: PositiveFloat = 1e-3
    few_shot_ridge: NonNegativeFloat = 40.0


class ClosedForm(Method):
    """A frozen foundation backbone, and a classifier solved from sums over all data so far."""

    name = "closed-form"
    schema = ClosedFormSettings
    network_type = Foundation
    network: Foundation
    settings: ClosedFormSettings

    @classmethod
    def defaults(cls, preset: dict[str, Any]) -> dict[str, Any]:
        return {}

    @torch.no_grad()
    def learn(self, state: Tensors) -> dict[str, Tensors]:
        step, settings = self.step, self.settings
        entries = ledger.unpack(state["ledger"]) if state else {}
        sums = self._gather(entries)
        carved = torch.zeros(step.classes, dtype=torch.long, device=step.hardware.device)
        totals = vars(sums) | {"carved": carved}
        for name in totals.keys() & state.keys():
            totals[name][: len(state[name])] += state[name].to(carved.device)
        for new, old in step.carved.items():
            carved[new] = old
        weights = solve(sums, settings.ridge, settings.few_shot_ridge)
        self.network.votes = nn.Parameter(calibrate(weights, sums, carved))
        return {"state": totals | {"ledger": ledger.pack(entries)}}

    def _gather(self, entries: Ledger) -> Sums:
        """The sums of what is news in this step. `entries` is brought up to date."""
        step = self.step
        copies = defaultdict(list)
        for sample in step.samples:
            if self._is_news(sample, entries.get(sample.image_digest)):
                copies[sample.image_digest].append(sample)
        if known := len(step.samples) - sum(map(len, copies.values())):
            say(f"{known} images are already in the model with these classes, and count only once.")
        # Copies of one image go to one rank, which enters each of their classes once.
        mine = [sample for same in ranks.my_share(list(copies.values())) for sample in same]
        frozen = Frozen(self.network, step.hardware).network
        sums = Sums.empty(self.network.width, step.classes, step.hardware.device)
        encoded = zip(mine, encode_all(frozen, mine, step.hardware), strict=True)
        for sample, item in track(encoded, "Summing", len(mine)):
            key = sample.image_digest
            entries[key] = self._enter(item, sample.present, entries.get(key), frozen, sums)
        for theirs in ranks.gather({s.image_digest: entries[s.image_digest] for s in mine}):
            entries |= theirs
        return Sums(*map(ranks.total, vars(sums).values()))

    def _is_news(self, sample: Sample, entry: Entry | None) -> bool:
        return entry is None or not sample.present <= entry.labelled

    def _enter(
        self,
        item: Encoded,
        present: frozenset[int],
        entry: Entry | None,
        network: Foundation,
        sums: Sums,
    ) -> Entry:
        """Add one image, or the labels that it did not have before, to `sums`."""
        features = item.features[0].flatten(1).T
        grid = CELLS * item.features.shape[2], CELLS * item.features.shape[3]

        def cells(pixels: Tensor) -> Tensor:
            return F.adaptive_avg_pool2d(pixels[None].float(), grid)[0]

        fresh = present - entry.labelled if entry else present
        shares = {index: cells(item.mask == index) for index in fresh}
        sums.images[list(fresh)] += 1
        background = cells(item.mask == BACKGROUND)
        before = guesses = (entry or Entry()).guesses(background)
        if entry:  # true labels now take the place of whatever was guessed about them
            superseded = torch.isin(before, before.new_tensor(self.step.labelled))
            guesses = before.masked_fill(
                superseded | (cells(item.mask > BACKGROUND) > 0), BACKGROUND
            )
        else:
            sums.add_patches(features)
            shares[VOID] = cells(item.mask == IGNORE)
            if not self.step.is_first and self.settings.old_classes == "unlabelled":
                scores = F.adaptive_avg_pool2d(
                    network.classify(item.features.float(), item.image), grid
                )
                guesses = scores[0].argmax(0).masked_fill(background < 1, BACKGROUND)
                guesses[torch.isin(guesses, guesses.new_tensor(self.step.labelled))] = BACKGROUND
        for index in set(torch.cat([before, guesses]).unique().tolist()) - {BACKGROUND}:
            shares[index] = (
                (guesses == index).float() - (before == index).float() + shares.get(index, 0)
            )
        sums.add_labels(features, shares)
        return Entry.of(present | entry.labelled if entry else present, guesses)

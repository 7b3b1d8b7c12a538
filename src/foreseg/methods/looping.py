"""The base of all methods that train DeepLab-V3 in the shared loop."""

from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from foreseg import memory, ranks
from foreseg.batches import Batch, Batches, MapReader
from foreseg.errors import ForesegError
from foreseg.loop import fit
from foreseg.methods.base import Method, Tensors
from foreseg.networks.deeplab import DeepLab
from foreseg.settings import LoopSettings


class LoopMethod(Method):
    """Calling it on a batch gives named losses, which the loop adds up and descends.

    The hooks run in this order:

        maps, begin_step
        for each epoch: begin_epoch, then forward for each batch
        end_step

    A resumed step runs `begin_step` again and then loads the module's parameters and buffers, so
    whatever changes later must be one of those. `forward` may be captured as a CUDA graph: it
    must keep its shapes fixed, change state in place, and read no tensor's value on the host.
    """

    schema = LoopSettings
    network_type: ClassVar[type[DeepLab]] = DeepLab
    network: DeepLab
    settings: LoopSettings

    def learn(self, state: Tensors) -> dict[str, Tensors]:
        """One stage. A method with several calls `fit` for each, under its own stage name."""
        settings, step = self.settings, self.step
        batches = self.prepare(state)
        lr = settings.lr if step.is_first else settings.later_lr
        fit(self, batches, self.iterations(batches), lr)
        parts = {"state": self.end_step(batches)}
        if settings.memory:
            parts["memory"] = memory.renew(self.network, batches)
        return parts

    def prepare(self, state: Tensors) -> Batches:
        """All that comes before the first iteration."""
        self._check_batch_size()
        batches = Batches(self.step, self.settings, self.maps())
        self.begin_step(batches, state)
        if self.ampleness < 1:
            self._hold_other_rows()
        return batches

    def iterations(self, batches: Batches) -> int:
        settings = self.settings
        if self.step.is_first:
            fixed = settings.iterations
        else:
            fixed = (settings.iterations_per_class or 0) * (len(self.step.labelled) + 1)
        return fixed or settings.epochs * batches.per_epoch

    def maps(self) -> dict[str, MapReader]:
        """Maps of each image to crop and flip with it. They arrive in `Batch.maps`."""
        return {}

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        """Give the network its new classes. By default their rows are random."""
        if added := self.step.classes - len(self.network.rows):
            fresh = nn.Linear(self.settings.head_width, added)
            rows = torch.cat([fresh.weight, fresh.bias[:, None]], 1).data
            self.network.set_rows(torch.cat([self.network.rows, rows.to(self.network.rows)]))

    def begin_epoch(self, epoch: int, batches: Batches, iterations: range) -> None:
        """Runs on every rank before the `iterations` of each epoch, counted from 0."""

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def end_step(self, batches: Batches) -> Tensors:
        """What the next step needs besides the network. It is saved in the model folder."""
        return {}

    def lr_factor(self, parameter: str) -> float:
        """The multiple of the learning rate at which the named parameter moves."""
        if self.step.is_first:
            return 1.0
        if parameter.startswith("network.classifier."):
            return self.settings.classifier_lr_factor * self._row_boost
        return self.ampleness**2

    @property
    def ampleness(self) -> float:
        """The step's images as a share of what `ample_share` asks for, up to 1."""
        images = len(self.step.samples)
        return images / max(images, self.settings.ample_share * self.step.earlier_images)

    def learned_rows(self) -> list[int]:
        """The classifier's rows that even a small step has to learn."""
        return list(self.step.labelled)

    def networks(self) -> list[nn.Module]:
        """All that run in an iteration, for the loop to compile."""
        return [self.network]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.norm_is_frozen:
            for module in self.network.modules():
                if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm | nn.Dropout):
                    module.eval()
        return self

    @property
    def norm_is_frozen(self) -> bool:
        return self.settings.freeze_norm and not self.step.is_first

    def _hold_other_rows(self) -> None:
        """Only `learned_rows` are to move faster; the rest, as the features."""
        scales = torch.full((self.step.classes,), self.ampleness**2 / self._row_boost)
        scales[self.learned_rows()] = 1
        for parameter in self.network.classifier.parameters():
            if parameter.requires_grad:
                by_row = scales.to(parameter.device).view(-1, *[1] * (parameter.ndim - 1))
                parameter.register_hook(partial(torch.mul, other=by_row))

    @property
    def _row_boost(self) -> float:
        return min(30, self.ampleness**-2)

    def _check_batch_size(self) -> None:
        size, count = self.settings.batch_size, ranks.count()
        if size % count:
            raise ForesegError(f"A batch of {size} cannot be shared evenly by {count} processes.")
        together = size if self.step.hardware.is_gpu else size // count
        if together == 1 and not self.norm_is_frozen:
            raise ForesegError(
                f"BatchNorm cannot learn from one image at a time. Raise batch_size to {2 * size}."
            )

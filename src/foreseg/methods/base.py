"""What a method is: typed settings, named losses, a few hooks and the state that it hands on."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from foreseg.batches import Batch, Batches, MapReader
from foreseg.loop import fit
from foreseg.network import DeepLab
from foreseg.settings import Settings
from foreseg.step import Step


class Method(nn.Module):
    """One step of learning. Calling it on a batch gives named losses, which the loop adds up.

    The hooks run in this order:

        maps, begin_step
        for each epoch: begin_epoch, then forward for each batch
        state

    A resumed step runs `begin_step` again and then loads the module's parameters and buffers, so
    whatever changes later must be one of those. `forward` may be captured as a CUDA graph: it
    must keep its shapes fixed, change state in place, and read no tensor's value on the host.
    """

    name: ClassVar[str]
    schema: ClassVar[type[Settings]] = Settings
    continual: ClassVar[bool] = True
    """False for a method that must see all classes at once."""
    first_step_as: ClassVar[str | None] = None
    """The method whose first step is the very same as this one's, so that a study can share it."""

    def __init__(self, network: DeepLab, settings: Settings, step: Step) -> None:
        super().__init__()
        self.network, self.settings, self.step = network, settings, step

    def learn(self, state: dict[str, Tensor]) -> None:
        """Run the step, given the previous one's `state`. Several stages would each call `fit`."""
        settings, step = self.settings, self.step
        batches = Batches(step, settings, self.maps())
        self.begin_step(batches, state)
        fit(
            self,
            batches,
            self.iterations(batches),
            settings.lr if step.is_first else settings.later_lr,
        )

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

    def begin_step(self, batches: Batches, state: dict[str, Tensor]) -> None:
        """Give the network its new classes. By default their rows are random."""
        if added := self.step.classes - len(self.network.rows):
            fresh = nn.Linear(self.settings.head_width, added)
            rows = torch.cat([fresh.weight, fresh.bias[:, None]], 1).data
            self.network.set_rows(torch.cat([self.network.rows, rows.to(self.network.rows)]))

    def begin_epoch(self, epoch: int, batches: Batches) -> None:
        """Runs on every rank before each epoch, counted from 0."""

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        """What the next step needs besides the network. It is saved in the model folder."""
        return {}

    def lr_factor(self, parameter: str) -> float:
        """The multiple of the learning rate at which the named parameter moves."""
        return 1.0

    def networks(self) -> list[nn.Module]:
        """All that run in an iteration, for the loop to compile."""
        return [self.network]

    def train(self, mode: bool = True) -> "Method":
        super().train(mode)
        if self.settings.freeze_norm and not self.step.is_first:
            for module in self.network.modules():
                if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                    module.eval()
        return self

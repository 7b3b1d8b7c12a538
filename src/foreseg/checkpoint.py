"""Saving a stage in mid-run, and taking it up again exactly there.

Batches, random numbers and the learning rate follow from the iteration's number, so that
number, the method's tensors and the optimiser's momentum are all there is to keep.
"""

import time
from pathlib import Path

import torch
from torch import Tensor, nn

from foreseg import ranks
from foreseg.run_folder import RunFolder
from foreseg.tensor_files import load_tensors, save_tensors, under


class Checkpoint:
    def __init__(
        self,
        run: RunFolder,
        stage: str,
        method: nn.Module,
        momentum: dict[str, Tensor],
        interval: float | None,
    ) -> None:
        self.run, self.method, self.momentum, self.interval = run, method, momentum, interval
        self.path: Path = run.checkpoint(stage)
        self._schedule(took=0)

    def restore(self) -> int:
        """Load the checkpoint if there is one. Returns the number of iterations done."""
        if not self.path.exists():
            return 0
        saved = load_tensors(self.path, "Delete it to start this step again.")
        own = under(f"rank{ranks.rank()}.", saved)
        self.method.load_state_dict(under("method.", saved) | own)
        for name, tensor in self.momentum.items():
            tensor.copy_(saved[f"momentum.{name}"])
        self.run.started = time.monotonic() - saved["seconds"].item()
        return int(saved["done"])

    def save_if_due(self, done: int) -> None:
        if ranks.on_leader(lambda: time.monotonic() >= self.due):
            self.save(done)

    def save(self, done: int) -> None:
        began = time.monotonic()
        tensors = {"done": torch.tensor(done), "seconds": torch.tensor(self.run.seconds)}
        state = self.method.state_dict()
        tensors |= {f"method.{name}": tensor for name, tensor in state.items()}
        tensors |= {f"momentum.{name}": tensor for name, tensor in self.momentum.items()}
        # Ranks agree on the parameters, but each has its own buffers, such as banked negatives.
        buffers = {name: b.cpu() for name, b in self.method.named_buffers() if name in state}
        for rank, theirs in list(enumerate(ranks.gather(buffers)))[1:]:
            differing = {name: b for name, b in theirs.items() if not b.equal(buffers[name])}
            tensors |= {f"rank{rank}.{name}": buffer for name, buffer in differing.items()}
        ranks.on_leader(lambda: save_tensors(self.path, tensors))
        self._schedule(took=time.monotonic() - began)

    def _schedule(self, took: float) -> None:
        wait = max(30, 50 * took) if self.interval is None else self.interval
        self.due = time.monotonic() + wait

"""Checkpoints from which a training stage resumes bit for bit.

Batches, random numbers and the learning rate follow from the iteration, so a checkpoint holds only
that, the method's tensors and the optimiser's state.
"""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from foreseg.engine.run_folder import RunFolder
from foreseg.runtime import distributed
from foreseg.runtime.tensor_files import checksum, load_tensors, save_tensors, under


@dataclass
class Checkpoint:
    run: RunFolder
    path: Path
    method: nn.Module
    optimiser_state: dict[str, Tensor]
    interval: float | None

    def __post_init__(self) -> None:
        self._schedule(took=0)

    def restore(self) -> int:
        """Load the checkpoint if there is one. Returns the number of iterations done."""
        if not self.path.exists():
            return 0
        saved = load_tensors(self.path, "Delete it to start this step again.")
        state = under("method.", saved) | under(f"rank{distributed.rank()}.", saved)
        fresh = self.method.state_dict()
        for name, buffer in self.method.named_buffers():
            # A buffer that is newer than the checkpoint, or sized for other ranks, starts afresh.
            if name in fresh and (name not in state or state[name].shape != buffer.shape):
                state[name] = buffer
        self.method.load_state_dict(state)
        for name, tensor in self.optimiser_state.items():
            tensor.copy_(saved[f"moments.{name}"])
        self.run.started = time.monotonic() - saved["seconds"].item()
        return int(saved["done"])

    def save_if_due(self, done: int) -> None:
        if distributed.on_rank_zero(lambda: time.monotonic() >= self.due):
            self.save(done)

    def save(self, done: int) -> None:
        began = time.monotonic()
        tensors = {"done": torch.tensor(done), "seconds": torch.tensor(self.run.seconds)}
        state = self.method.state_dict()
        tensors |= {f"method.{name}": tensor for name, tensor in state.items()}
        tensors |= {f"moments.{name}": tensor for name, tensor in self.optimiser_state.items()}
        # Ranks agree on the parameters, but each has its own buffers, such as banked negatives.
        buffers = {name: b for name, b in self.method.named_buffers() if name in state}
        sums = {name: checksum({name: buffer}) for name, buffer in buffers.items()}
        on_rank_zero = distributed.on_rank_zero(lambda: sums)
        own = {name: buffers[name].cpu() for name in sums if sums[name] != on_rank_zero[name]}
        for rank, theirs in enumerate(distributed.gather(own)):
            tensors |= {f"rank{rank}.{name}": buffer for name, buffer in theirs.items()}
        distributed.on_rank_zero(lambda: save_tensors(self.path, tensors))
        self._schedule(took=time.monotonic() - began)

    def _schedule(self, took: float) -> None:
        wait = max(30, 50 * took) if self.interval is None else self.interval
        self.due = time.monotonic() + wait

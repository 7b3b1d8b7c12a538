"""Collectives for a `torchrun` job. They also work in a single process."""

import atexit
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from foreseg.errors import ForesegError
from foreseg.runtime.console import track
from foreseg.runtime.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")

TIMEOUT = timedelta(hours=2)
"""For a collective, except while rank 0 works alone, which may take any time."""
SECONDS_TO_LEAVE = 5
"""How long a rank that exits waits for the others to do so."""

_patient_group: dist.ProcessGroup | None = None


def is_job() -> bool:
    """Whether `torchrun` started this process and others."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def join(device: torch.device) -> None:
    """Initialise the process group, if this process is part of a job."""
    global _patient_group
    on_gpu = device.type == "cuda"
    if is_job() and on_gpu:
        torch.cuda.set_device(device)  # NCCL sends objects through the current device
    if is_job() and not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=TIMEOUT)
        _patient_group = cast(dist.ProcessGroup, dist.new_group(timeout=timedelta(days=20)))
        atexit.register(_leave, _patient_group.get_group_store(), world_size())


def _leave(store: dist.Store, ranks: int) -> None:
    """Destroy the process group, but only if every rank is exiting.

    NCCL would make a failed rank wait there for others that wait for it in a collective. Once it
    has exited, `torchrun` ends them.
    """
    global _patient_group
    _patient_group, deadline = None, time.monotonic() + SECONDS_TO_LEAVE
    with suppress(dist.DistError):  # the store may have gone with another rank
        store.add("exiting", 1)
        while store.add("exiting", 0) < ranks:
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)
    if dist.is_initialized():
        dist.destroy_process_group()


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def shard(items: Sequence[T]) -> Sequence[T]:
    """This rank's share of `items`. Each goes to exactly one rank, with no padding."""
    return items[rank() :: world_size()]


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum `tensor` over the ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def interleaved(mine: list[R]) -> list[R]:
    """Every rank's results for its `shard`, in the order of the items."""
    shards = gather(mine)
    return [shards[n % len(shards)][n // len(shards)] for n in range(sum(map(len, shards)))]


def map_shared(function: Callable[[T], R], items: Sequence[T], title: str) -> list[R]:
    """`map`, with the work shared among the ranks and their threads."""
    mine = shard(items)
    return interleaved(list(track(map_ahead(function, mine), title, len(mine))))


def on_rank_zero(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 only. All ranks wait, and get its result or its error."""
    if world_size() == 1:
        return action()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome[0] = action()
        except ForesegError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, group=_patient_group)
    if isinstance(outcome[0], ForesegError):
        raise outcome[0]
    return outcome[0]

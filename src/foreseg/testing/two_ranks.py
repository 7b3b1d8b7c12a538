"""A first and a later step on two CPU ranks."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from foreseg.engine.run_folder import RunFolder
from foreseg.methods.base import Tensors
from foreseg.runtime.hardware import Hardware
from foreseg.testing.tiny import some_scenes, trainer_of


def learn_later(settings: dict[str, Any], parent: Path, folder: Path) -> Tensors:
    """What this process holds after a later step: the network's parameters, and what it saves."""
    trainer = trainer_of(settings, some_scenes(), parent, [4, 5])
    method, state = trainer.begin(Hardware.choose("cpu", "fp32"), RunFolder(folder))
    parts = method.learn(state) | {"weights": dict(method.network.named_parameters())}
    return {f"{name}.{k}": v.detach() for name, part in parts.items() for k, v in part.items()}


def on_two_ranks(settings: dict[str, Any], parent: Path, folder: Path) -> list[Tensors]:
    """Each rank's `learn_later`. Before it, they train a first model into `folder/first`."""
    context = multiprocessing.get_context("forkserver")
    # Imported once for all methods, and not by each rank when it first needs them.
    context.set_forkserver_preload([__name__, "torch._dynamo", "tensorboardX", "higra"])
    with ProcessPoolExecutor(2, context) as pool:
        jobs = [pool.submit(_work, rank, settings, parent, folder) for rank in range(2)]
        return [{k: torch.from_numpy(v) for k, v in job.result().items()} for job in jobs]


def _work(rank: int, settings: dict[str, Any], parent: Path, folder: Path) -> dict[str, Any]:
    os.environ["FORESEG_CACHE"] = str(folder / "cache")
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", None, timedelta(seconds=120), 2, rank, store)
    try:
        trainer_of(settings, some_scenes(), labelled=[1, 2, 3]).run(folder / "first", "cpu")
        return {k: v.numpy() for k, v in learn_later(settings, parent, folder / "later").items()}
    finally:
        dist.destroy_process_group()

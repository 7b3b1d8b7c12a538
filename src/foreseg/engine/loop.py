"""The training loop, shared by all methods that train by gradient descent."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, Protocol, cast

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam

from foreseg.engine import curves
from foreseg.engine.batches import Batches, PaddedBatch
from foreseg.engine.checkpoint import Checkpoint
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.networks.base import Network
from foreseg.runtime import distributed
from foreseg.runtime.acceleration import REPAYS_COMPILING, captured, compiling
from foreseg.runtime.console import log, track
from foreseg.settings import LoopSettings

CHECK_EVERY = 20
"""Losses are read from the device, logged and checked once in this many iterations."""
MIN_EPOCHS = 4
"""A stage of fewer epochs is cut into this many parts, and `begin_epoch` runs before each."""
SKIPPED = "skipped"
MAIN = "main"
"""The name of a step's main training stage."""


class Trainable(Protocol):
    """An `nn.Module` that maps a `Batch` to named losses. `LoopMethod` documents the hooks."""

    uses_adam: ClassVar[bool]
    step: Step

    @property
    def settings(self) -> LoopSettings: ...
    def schedule(self, settings: Any, step: Step) -> dict[str, int]: ...
    def begin_epoch(self, epoch: int, batches: Batches, iterations: range) -> None: ...
    def lr_factor(self, parameter: str) -> float: ...
    def lr_share(self, progress: float) -> float: ...
    def networks(self) -> list[nn.Module]: ...
    def snapshot(self) -> Network: ...


def fit(method: Trainable, batches: Batches, iterations: int, lr: float, stage: str = MAIN) -> None:
    """Train one stage of a step, resuming from its checkpoint if there is one.

    Args:
        method: A `LoopMethod` or `Stage`. Its parameters are trained in place.
        batches: The training data.
        iterations: The number of optimiser updates.
        lr: The base learning rate, which `lr_share` and `lr_factor` scale.
        stage: Names the checkpoint and the curves. A resumed run skips finished stages.

    Raises:
        ForesegError: If the loss stays non-finite.
    """
    step, settings = method.step, method.settings
    update = TrainIteration(method, batches)
    path, interval = step.run.checkpoint(stage), settings.checkpoint_seconds
    checkpoint = Checkpoint(step.run, path, update.module, update.optimiser_state, interval)
    done = checkpoint.restore()
    if done == iterations:
        return
    if done:
        log.info(f"Continuing from iteration {done} of {iterations}.")
    guard, record = NonFiniteGuard(update.module), partial(curves.record, step.run.curves / stage)
    curves.rewind(step.run.curves / stage, done)
    per_epoch = min(batches.per_epoch, math.ceil(iterations / MIN_EPOCHS))
    evaluate = step.evaluate if stage == MAIN else None
    remaining = range(done, iterations)
    with update.accelerated(len(remaining)) as iterate:
        feed = zip(remaining, batches.training(remaining), strict=True)
        title = "Training" if stage == MAIN else f"Training the {stage}"
        for iteration, padded in track(feed, title, len(remaining)):
            epoch, offset = divmod(iteration, per_epoch)
            if offset == 0:
                if evaluate:
                    record(iteration, evaluate(method.snapshot()))
                seed_torch(settings.seed, step.old_classes, epoch)
                method.begin_epoch(epoch, batches, range(iterations)[iteration:][:per_epoch])
            seed_torch(settings.seed, step.old_classes, iteration, 1 + distributed.rank())
            update.set_lr(rate := lr * method.lr_share(iteration / iterations))
            guard.add(iterate(padded.to(step.hardware.device)))
            done = iteration + 1
            if done % CHECK_EVERY == 0 or done == iterations:
                record(done, guard.check(done) | {"lr": rate})
                if done < iterations:
                    checkpoint.save_if_due(done)
        if evaluate:
            record(done, evaluate(method.snapshot()))
    if len(method.schedule(settings, step)) > 1 or stage != MAIN:
        checkpoint.save(done)
    else:
        checkpoint.save_if_due(done)
    if guard.skipped:
        log.warning(f"{guard.skipped} iterations had a non-finite gradient and were skipped.")


def in_classifier(parameter: str) -> bool:
    """Whether a method's parameter, such as "network.classifier.bias", is a classifier's."""
    return parameter.startswith("network.") and ".classifier." in parameter


def seed_torch(*position: int) -> None:
    """Seed PyTorch from a position in the run, so that a checkpoint needs no generator state."""
    seed = int(np.random.SeedSequence(position).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


class TrainIteration:
    """Crop, forward pass, backward pass and update, with no host-device synchronisation."""

    def __init__(self, method: Trainable, batches: Batches) -> None:
        self.method, self.batches = method, batches
        self.module = module = cast(nn.Module, method)
        self.hardware = method.step.hardware
        device = self.hardware.device
        self.max_norm = None if method.step.is_first else method.settings.max_gradient_norm
        if distributed.world_size() > 1 and self.hardware.is_gpu:
            convert_sync_batchnorm(module)
        self.hardware.place(module.train())
        self.losses = module
        if distributed.world_size() > 1:
            self.losses = DistributedDataParallel(module, broadcast_buffers=False)

        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        # The features, the classifier and a method's own heads are clipped apart, so that a large
        # gradient in one does not slow the others.
        self.parts: dict[tuple[bool, bool], list[nn.Parameter]] = {}
        groups: dict[float, dict[str, Any]] = {}
        for name, parameter in trained.items():
            part = name.startswith("network."), in_classifier(name)
            self.parts.setdefault(part, []).append(parameter)
            factor = method.lr_factor(name)
            empty = {"params": [], "factor": factor, "lr": torch.zeros((), device=device)}
            groups.setdefault(factor, empty)["params"].append(parameter)
        self.optimiser = _optimiser(method, list(groups.values()))
        self.optimiser_state = {
            f"{name}.{part}": tensor
            for name, parameter in trained.items()
            for part, tensor in self.optimiser.state[parameter].items()
        }

    def set_lr(self, lr: float) -> None:
        for group in self.optimiser.param_groups:
            group["lr"].fill_(lr * group["factor"])

    def __call__(self, padded: PaddedBatch) -> dict[str, Tensor]:
        """The named losses, and under `SKIPPED` 1.0 if a non-finite gradient was not applied."""
        self.optimiser.zero_grad()
        losses = self.losses(self.batches.crop(padded))
        torch.stack(list(losses.values())).sum().backward()
        norms = []
        for part in self.parts.values():
            if gradients := [p.grad for p in part if p.grad is not None]:
                norms.append(nn.utils.get_total_norm(gradients))
                if self.max_norm:
                    nn.utils.clip_grads_with_norm_(part, self.max_norm, norms[-1])
        skipped = (~torch.stack(norms).sum().isfinite()).float()
        self.optimiser.found_inf = skipped  # type: ignore[attr-defined]
        self.optimiser.step()
        return {name: loss.detach() for name, loss in losses.items()} | {SKIPPED: skipped}

    @contextmanager
    def accelerated(self, iterations: int) -> Iterator[Callable[[PaddedBatch], dict[str, Tensor]]]:
        """This iteration, compiled and captured as a CUDA graph where that saves time."""
        settings, on_gpu = self.method.settings, self.hardware.is_gpu
        pixels = iterations * settings.batch_size * settings.crop**2 // distributed.world_size()
        worth_compiling = settings.speedup == "auto" and on_gpu and pixels >= REPAYS_COMPILING
        with ExitStack() as stack:
            if on_gpu:
                cudnn = torch.backends.cudnn
                stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = True
            if worth_compiling or settings.speedup == "compile":
                stack.enter_context(compiling(self.method.networks()))
            captures = on_gpu and distributed.world_size() == 1 and settings.speedup != "eager"
            yield captured(self) if captures else self


def _optimiser(method: Trainable, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """SGD or Adam with zeroed state, which a skipped first update would leave uninitialised."""
    settings = method.settings
    shared: dict[str, Any] = {"weight_decay": settings.weight_decay, "fused": True}
    optimiser = (
        Adam(groups, capturable=method.step.hardware.is_gpu, **shared)
        if method.uses_adam
        else SGD(groups, momentum=settings.momentum, nesterov=settings.nesterov, **shared)
    )
    parts = ("exp_avg", "exp_avg_sq") if method.uses_adam else ("momentum_buffer",)
    for parameter in (parameter for group in groups for parameter in group["params"]):
        state = optimiser.state[parameter] = {part: torch.zeros_like(parameter) for part in parts}
        if method.uses_adam:
            state["step"] = parameter.new_zeros(())
    return optimiser


class NonFiniteGuard:
    """Stops a run whose loss stays non-finite, and restores BatchNorm statistics after a NaN."""

    def __init__(self, module: nn.Module) -> None:
        floats = (t for t in module.state_dict(keep_vars=True).values() if t.is_floating_point())
        self.buffers = [tensor for tensor in floats if not isinstance(tensor, nn.Parameter)]
        self.last_good = [buffer.clone() for buffer in self.buffers]
        self.names: list[str] = []
        self.recent: list[Tensor] = []
        self.skipped = 0

    def add(self, losses: dict[str, Tensor]) -> None:
        self.names = list(losses)
        self.recent.append(torch.stack(list(losses.values())))

    def check(self, done: int) -> dict[str, float]:
        """Returns the mean of each loss since the last check."""
        history = distributed.all_reduce(torch.stack(self.recent)).cpu()
        recent = dict(zip(self.names, history.T, strict=True))
        skipped = int(recent[SKIPPED].count_nonzero())
        if 2 * skipped > CHECK_EVERY or skipped == done:
            terms = [name for name, values in recent.items() if not values.isfinite().all()]
            culprit = "the loss " + " and ".join(map(repr, terms)) if terms else "the gradient"
            raise ForesegError(
                f"Training stopped at iteration {done}: {culprit} "
                f"was not finite in {skipped} of the last {len(self.recent)} iterations. Any "
                "checkpoint is from before that. Lower lr or later_lr, and add --overwrite."
            )
        for buffer, good in zip(self.buffers, self.last_good, strict=True):
            if skipped:  # a forward pass updates statistics even when its step is skipped
                buffer.copy_(buffer.where(buffer.isfinite(), good))
            good.copy_(buffer)
        self.skipped += skipped
        self.recent.clear()
        applied = recent.pop(SKIPPED) == 0
        return {
            f"loss/{name}": v[applied].mean().item() / distributed.world_size()
            for name, v in recent.items()
        }

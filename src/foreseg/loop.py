"""The training loop that every method shares. It knows none of them by name."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from foreseg import ranks
from foreseg.acceleration import REPAYS_COMPILING, captured, compiling
from foreseg.batches import Batches, Canvases
from foreseg.checkpoint import Checkpoint
from foreseg.console import say, track
from foreseg.errors import ForesegError

if TYPE_CHECKING:
    from foreseg.methods.looping import LoopMethod

CHECK_EVERY = 20
"""Iterations between the only moments at which the host waits for the device."""
FEWEST_EPOCHS = 4
"""A step that sees its images fewer times is cut into this many parts for `begin_epoch`."""
SKIPPED = "skipped"


def fit(
    method: "LoopMethod", batches: Batches, iterations: int, lr: float, stage: str = "main"
) -> None:
    """Train `method` by SGD with polynomial decay, from its checkpoint if there is one."""
    step, settings = batches.step, batches.settings
    update = Update(method, batches)
    checkpoint = Checkpoint(step.run, stage, method, update.momentum, settings.checkpoint_seconds)
    if done := checkpoint.restore():
        say(f"Continuing from iteration {done} of {iterations}.")
    watch = Watch(method)
    per_epoch = min(batches.per_epoch, math.ceil(iterations / FEWEST_EPOCHS))
    remaining = range(done, iterations)
    with update.accelerated(len(remaining)) as iterate:
        feed = zip(remaining, batches.training(remaining), strict=True)
        for iteration, canvases in track(feed, "Training", len(remaining)):
            epoch, place = divmod(iteration, per_epoch)
            if place == 0:
                seed_torch(settings.seed, step.old_classes, epoch)
                method.begin_epoch(epoch, batches, range(iterations)[iteration:][:per_epoch])
            seed_torch(settings.seed, step.old_classes, iteration, 1 + ranks.rank())
            update.set_lr(lr * (1 - iteration / iterations) ** 0.9)
            watch.add(iterate(canvases.to(step.hardware.device)))
            if (iteration + 1) % CHECK_EVERY == 0 or iteration + 1 == iterations:
                watch.check(iteration + 1)
                checkpoint.save_if_due(iteration + 1)
    if watch.skipped:
        say(f"{watch.skipped} iterations had a non-finite gradient and were skipped.")


def seed_torch(*place: int) -> None:
    """Make PyTorch's random numbers a function of a place in the run, with no state to save."""
    seed = int(np.random.SeedSequence(place).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


class Update:
    """One iteration: crop, forward, backward, step. It never makes the host wait."""

    def __init__(self, method: "LoopMethod", batches: Batches) -> None:
        self.method, self.batches = method, batches
        settings, self.hardware = batches.settings, batches.step.hardware
        device = self.hardware.device
        self.max_norm = None if batches.step.is_first else settings.max_gradient_norm
        if ranks.count() > 1 and self.hardware.is_gpu:
            convert_sync_batchnorm(method)
        self.hardware.place(method)
        method.train()
        self.losses: nn.Module = method
        if ranks.count() > 1:
            self.losses = DistributedDataParallel(method, broadcast_buffers=False)

        trained = {name: p for name, p in method.named_parameters() if p.requires_grad}
        self.parameters = list(trained.values())
        groups: dict[float, dict[str, Any]] = {}
        for name, parameter in trained.items():
            factor = method.lr_factor(name)
            blank = {"params": [], "factor": factor, "lr": torch.zeros((), device=device)}
            groups.setdefault(factor, blank)["params"].append(parameter)
        self.optimiser = torch.optim.SGD(
            groups.values(),
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        # Made here, because the optimiser would leave them unset if its first step is skipped.
        self.momentum = {name: torch.zeros_like(p) for name, p in trained.items()}
        for name, parameter in trained.items():
            self.optimiser.state[parameter]["momentum_buffer"] = self.momentum[name]

    def set_lr(self, lr: float) -> None:
        for group in self.optimiser.param_groups:
            group["lr"].fill_(lr * group["factor"])

    def __call__(self, canvases: Canvases) -> dict[str, Tensor]:
        """The named losses, and under `SKIPPED` 1.0 if a non-finite gradient was not applied."""
        self.optimiser.zero_grad()
        losses = self.losses(self.batches.crop(canvases))
        torch.stack(list(losses.values())).sum().backward()
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        skipped = self.optimiser.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        if self.max_norm:  # the fused optimiser divides by this as it steps
            self.optimiser.grad_scale = (norm / self.max_norm).clamp(min=1)  # type: ignore[attr-defined]
        self.optimiser.step()
        return {name: loss.detach() for name, loss in losses.items()} | {SKIPPED: skipped}

    @contextmanager
    def accelerated(self, iterations: int) -> Iterator[Callable[[Canvases], dict[str, Tensor]]]:
        """This update, compiled and captured as far as `iterations` of it repay."""
        settings, on_gpu = self.batches.settings, self.hardware.is_gpu
        pixels = iterations * settings.batch_size * settings.crop**2 // ranks.count()
        repays = settings.speedup == "auto" and on_gpu and pixels >= REPAYS_COMPILING
        with ExitStack() as stack:
            if on_gpu:
                cudnn = torch.backends.cudnn
                stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = True
            if repays or settings.speedup == "compile":
                stack.enter_context(compiling(self.method.networks(), or_eager=repays))
            captures = on_gpu and ranks.count() == 1 and settings.speedup != "eager"
            yield captured(self) if captures else self


class Watch:
    """Stops a run whose loss stays non-finite, and mends what a passing fault left behind."""

    def __init__(self, method: nn.Module) -> None:
        self.buffers = [b for b in method.state_dict(keep_vars=True).values() if _is_statistic(b)]
        self.last_good = [buffer.clone() for buffer in self.buffers]
        self.names: list[str] = []
        self.recent: list[Tensor] = []
        self.skipped = 0

    def add(self, losses: dict[str, Tensor]) -> None:
        self.names = list(losses)
        self.recent.append(torch.stack(list(losses.values())))

    def check(self, done: int) -> None:
        recent = dict(zip(self.names, ranks.total(torch.stack(self.recent)).cpu().T, strict=True))
        skipped = int(recent[SKIPPED].count_nonzero())
        if 2 * skipped > CHECK_EVERY or skipped == done:
            terms = [name for name, values in recent.items() if not values.isfinite().all()]
            raise ForesegError(
                f"Training stopped at iteration {done}: "
                f"{'the loss ' + ' and '.join(map(repr, terms)) if terms else 'the gradient'} "
                f"was not finite in {skipped} of the last {len(self.recent)} iterations. Any "
                "checkpoint is from before that. Lower lr or later_lr, and add --overwrite."
            )
        for buffer, good in zip(self.buffers, self.last_good, strict=True):
            if skipped:  # a forward pass updates statistics even when its step is skipped
                buffer.copy_(buffer.where(buffer.isfinite(), good))
            good.copy_(buffer)
        self.skipped += skipped
        self.recent.clear()


def _is_statistic(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not isinstance(tensor, nn.Parameter)

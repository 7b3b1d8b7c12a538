"""Speeding up a training iteration with `torch.compile` and CUDA graphs."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch import config as autograd_config
from torch.fx.experimental import _config as shape_config

from foreseg.errors import first_line
from foreseg.runtime.console import log

C = TypeVar("C", bound=Callable[..., Any])
T = TypeVar("T", bound=tuple[Tensor, ...])

REPAYS_COMPILING = 2000 * 16 * 512**2
"""Pixels in a step from which compiling pays: 2,000 iterations that each save 25 ms, for 45 s."""

_fusing = ContextVar("fusing", default=False)


def fused(function: C) -> C:
    """`function`, compiled with dynamic shapes if called inside `compiling`, and else unchanged."""
    return _compiled(function) if _fusing.get() else function


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=True)


@contextmanager
def compiling(networks: Iterable[nn.Module]) -> Iterator[None]:
    """Compile the blocks that repeat in `networks`, and whatever goes through `fused`.

    Identical blocks share one compilation, so four cover 29 of ResNet-101's 33. None of them
    depends on the number of classes. Code that fails to compile (there may be no C compiler)
    runs eagerly after a warning.
    """
    blocks = [block for network in networks for block in _repeated_blocks(network)]
    for block in blocks:
        block.compile(dynamic=False)
    token, dynamo_log = _fusing.set(True), logging.getLogger("torch._dynamo.convert_frame")
    dynamo_log.addFilter(summarise := _OneLineOnFailure())
    try:
        with (
            torch._dynamo.config.patch(
                recompile_limit=64, specialize_float=True, suppress_errors=True
            ),
            # A backward pass that is compiled only when it runs could no longer fall back.
            autograd_config.patch(force_non_lazy_backward_lowering=True),
            # A class count that happens to equal the batch size must not be tied to it.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            yield
    finally:
        _fusing.reset(token)
        dynamo_log.removeFilter(summarise)


class _OneLineOnFailure(logging.Filter):
    """Gives one warning in place of PyTorch's traceback for each function that fails to compile."""

    warned = False

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        if error and not self.warned:
            self.warned = True
            log.warning(f"Compiling failed, so training is slower: {first_line(error)}")
        return error is None


def _repeated_blocks(network: nn.Module) -> Iterator[nn.Module]:
    for stage in network.modules():
        if isinstance(stage, nn.Sequential):
            alike = defaultdict(list)
            for block in stage:
                # SyncBatchNorm needs a collective, which cannot be compiled.
                parts = list(block.modules())
                syncs = any(isinstance(m, nn.SyncBatchNorm) and m.training for m in parts)
                if len(parts) > 1 and not syncs:
                    alike[_shape_of(block)].append(block)
            yield from (block for blocks in alike.values() if len(blocks) > 1 for block in blocks)


def _shape_of(block: nn.Module) -> tuple[object, ...]:
    """Ignores activations, so a block whose last ReLU was moved out is grouped with the rest."""
    return type(block), *(parameter.shape for parameter in block.parameters())


def captured(
    iterate: Callable[[T], dict[str, Tensor]], warm_ups: int = 3
) -> Callable[[T], dict[str, Tensor]]:
    """`iterate` as a CUDA graph. Its inputs keep their shapes; a call reuses the last's outputs.

    The first calls run as usual, so that kernels are compiled and chosen before the capture. If
    the capture fails, every call runs as usual, after a warning.
    """
    stream, calls = torch.cuda.Stream(), 0
    later = iterate

    def call(inputs: T) -> dict[str, Tensor]:
        nonlocal calls, later
        calls += 1
        if calls <= warm_ups:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                outputs = iterate(inputs)
            torch.cuda.synchronize()
            return outputs
        if calls == warm_ups + 1:
            try:
                later = _capture(iterate, inputs, stream)
            except RuntimeError as error:
                log.warning(f"No CUDA graph, so training is slower: {first_line(error)}")
        return later(inputs)

    return call


def _capture(
    iterate: Callable[[T], dict[str, Tensor]], fixed_inputs: T, stream: torch.cuda.Stream
) -> Callable[[T], dict[str, Tensor]]:
    """Record `iterate` without running it, and return the function that replays it."""
    graph = torch.cuda.CUDAGraph()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    state, outer_stream = generator.clone_state(), torch.cuda.current_stream()
    try:
        # "thread_local" lets the loader's threads go on pinning memory during the capture.
        with (
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
            _refusing_to_synchronise(),
        ):
            fixed_outputs = iterate(fixed_inputs)
    except RuntimeError:
        # If CUDA itself gave up, PyTorch leaves its generator and its stream as in a capture.
        generator.graphsafe_set_state(state)
        torch.cuda.set_stream(outer_stream)
        raise

    def replay(inputs: T) -> dict[str, Tensor]:
        for fixed, fresh in zip(fixed_inputs, inputs, strict=True):
            fixed.copy_(fresh)
        graph.replay()
        return fixed_outputs

    return replay


@contextmanager
def _refusing_to_synchronise() -> Iterator[None]:
    """Reading a value on the host raises before it reaches CUDA, so the capture ends cleanly."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)

"""The device that a command runs on, the precision that is fastest there, and its memory."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

from foreseg.errors import ForesegError, first_line
from foreseg.runtime import distributed
from foreseg.runtime.console import log
from foreseg.runtime.threads import local_ranks

_CPU = torch.device("cpu")
_OUT_OF_MEMORY = re.compile("out of memory|DefaultCPUAllocator|ALLOC(ATION)?_FAILED")
_SUITABLE_BUILD = "pytorch.org has builds of PyTorch for other cards and drivers."


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    """What convolutions compute in. Weights, logits and losses stay in float32."""

    @classmethod
    def choose(cls, device: str | None = None, precision: str = "auto") -> "Hardware":
        """The named device, or a GPU if one works. Joins the `torchrun` job, if any."""
        chosen = _named_device(device) if device else _default_device()
        distributed.join(chosen)
        use_bf16 = precision == "bf16" or (precision == "auto" and _has_bf16(chosen))
        return cls(chosen, torch.bfloat16 if use_bf16 else torch.float32)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def gpu_bytes(self) -> int:
        """The card's memory, used or not."""
        return torch.cuda.get_device_properties(self.device).total_memory

    def place(self, module: nn.Module) -> None:
        """Move `module` to the device, in the memory layout in which convolutions are fastest."""
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        # A cast that is cached on the host cannot be replayed by a CUDA graph.
        use_bf16 = self.dtype == torch.bfloat16
        kind = "cuda" if self.is_gpu else "cpu"
        return torch.autocast(kind, torch.bfloat16, enabled=use_bf16, cache_enabled=False)

    @contextmanager
    def in_use(self, batch_size: int = 1) -> Iterator[None]:
        """Work on the device: it is the current one, and float32 is not rounded to TF32.

        The caller's own choices come back after the block. Running out of memory inside it raises
        a `ForesegError` with advice, which begins with halving a `batch_size` above 1.
        """
        with ExitStack() as stack:
            if self.is_gpu:
                stack.enter_context(torch.cuda.device(self.device))
                if self.dtype == torch.float32:
                    stack.enter_context(_WITHOUT_TF32)
            try:
                yield
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise ForesegError(self._memory_advice(error, batch_size)) from error

    def _memory_advice(self, error: Exception, batch_size: int) -> str:
        if self.is_gpu and not isinstance(error, MemoryError) and "CPU" not in str(error):
            fault = f"GPU {self.device.index} ran out of its {self.gpu_bytes / 2**30:.0f} GiB"
            remedy = "--device cpu, or stop other programs that use the card"
        else:
            fault, remedy = "This machine ran out of memory", "or stop other programs"
        halve = f"--set batch_size={batch_size // 2}"
        less = halve if batch_size > 1 else "a smaller backbone or input size"
        return f"{fault}. Try {less}, {remedy}."


def is_out_of_memory(error: Exception) -> bool:
    """Only PyTorch's GPU allocator has a type for it. The CPU's, cuBLAS and cuDNN have words."""
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or bool(_OUT_OF_MEMORY.search(str(error)))


class _WithoutTF32:
    """Turns off cuDNN's TF32, a switch for the whole process, while any thread is inside."""

    def __init__(self) -> None:
        self._lock, self._inside, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        # Only the new switch can always be read, and only the old one keeps the two consistent.
        with self._lock:
            self._inside += 1
            if torch.backends.cudnn.conv.fp32_precision == "tf32":  # type: ignore[attr-defined]
                torch.backends.cudnn.allow_tf32, self._was_on = False, True

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._was_on and not self._inside:
                torch.backends.cudnn.allow_tf32, self._was_on = True, False


_WITHOUT_TF32 = _WithoutTF32()


def _default_device() -> torch.device:
    if not torch.cuda.device_count():
        return _CPU
    if distributed.is_job():  # a rank on the CPU could not talk to those on GPUs
        return _named_device("cuda")
    index = _current_gpu()
    if fault := _fault_of(index):
        _warn_once(f"Running on the CPU, since {fault}")
        return _CPU
    return torch.device("cuda", index)


def _named_device(name: str) -> torch.device:
    kind, _, number = name.partition(":")
    if name == "cpu":
        return _CPU
    if kind != "cuda" or (number and not number.isdecimal()):
        raise ForesegError(f"Unknown device {name!r}. Choose from: cpu, cuda, cuda:N.")
    own = int(os.environ.get("LOCAL_RANK", 0)) if distributed.is_job() else _current_gpu()
    index = int(number or own)
    if index != own and local_ranks() > 1:
        raise ForesegError(
            f"--device {name} would put every rank on one card. Use --device cuda, and choose "
            "the cards with CUDA_VISIBLE_DEVICES."
        )
    if index >= torch.cuda.device_count():
        raise ForesegError(
            f"There is no GPU {index}: PyTorch sees {torch.cuda.device_count()}. Use --device cpu."
        )
    if fault := _fault_of(index):
        raise ForesegError(f"{fault} Or use --device cpu.")
    return torch.device("cuda", index)


def _current_gpu() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


@cache
def _fault_of(index: int) -> str | None:
    """Why a GPU cannot run a convolution: PyTorch lists cards that it has no kernels for."""
    try:
        ones = torch.ones(1, 8, 3, 3, device=torch.device("cuda", index))
        F.conv2d(ones, ones).item()
    except RuntimeError as error:
        remedy = "Stop other programs that use it." if is_out_of_memory(error) else _SUITABLE_BUILD
        return f"GPU {index} cannot be used: {first_line(error)} {remedy}"
    return None


_warn_once = cache(log.warning)


def _has_bf16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    # The second is false where ONEDNN_MAX_CPU_ISA keeps the kernels from using it.
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()

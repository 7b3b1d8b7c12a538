"""Choosing and using a device. No GPU is visible here, so the cards are stand-ins."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from foreseg import ForesegError
from foreseg.runtime import hardware
from foreseg.runtime.hardware import Hardware

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nMore."
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."


@pytest.fixture
def cards(monkeypatch):
    """Two cards of 8 GiB, of which the caller has made the second current."""
    state, ones = SimpleNamespace(current=1, fault=None), torch.ones

    def ones_on_card(*shape, device):
        if state.fault:
            raise RuntimeError(state.fault)
        return ones(*shape)

    @contextmanager
    def device(chosen):
        before, state.current = state.current, chosen.index
        try:
            yield
        finally:
            state.current = before

    stand_ins = {
        "device_count": lambda: 2,
        "is_initialized": lambda: True,
        "current_device": lambda: state.current,
        "set_device": lambda chosen: pytest.fail("The caller's device was changed."),
        "device": device,
        "is_bf16_supported": lambda including_emulation: state.current == 0,
        "get_device_properties": lambda _: SimpleNamespace(total_memory=8 * 2**30),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "ones", ones_on_card)
    yield state
    hardware._fault_of.cache_clear()


@pytest.mark.parametrize("fault", [NO_KERNEL, OLD_DRIVER, "CUDA error: out of memory"])
def test_an_unusable_card_gives_the_cpu_and_one_note_unless_it_was_named(cards, fault, capsys):
    cards.fault = fault
    assert [Hardware.choose().device.type for _ in range(2)] == ["cpu", "cpu"]
    (note,) = capsys.readouterr().err.splitlines()
    assert note.startswith(f"Running on the CPU, since GPU 1 cannot be used: {fault[:20]}")
    with pytest.raises(ForesegError, match=r"GPU 1 cannot be used.*--device cpu"):
        Hardware.choose("cuda")


def test_the_caller_s_device_is_the_default_and_stays_current(cards):
    assert Hardware.choose() == Hardware(torch.device("cuda:1"), torch.float32)
    other = Hardware.choose("cuda:0")
    assert (other.dtype, cards.current) == (torch.bfloat16, 1)
    with other.in_use():
        assert cards.current == 0
    assert cards.current == 1


def test_ranks_share_no_card_and_none_falls_back_alone(cards, monkeypatch):
    for name, value in ("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "2"), ("LOCAL_RANK", "0"):
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("foreseg.runtime.distributed.join", lambda device: None)
    cards.fault = NO_KERNEL
    with pytest.raises(ForesegError, match="every rank on one card"):
        Hardware.choose("cuda:1")
    with pytest.raises(ForesegError, match="GPU 0 cannot be used"):
        Hardware.choose()


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", False), ("bf16", True)])
def test_fp32_is_not_tf32_until_the_last_thread_is_done(cards, precision, tf32):
    first, second = (Hardware.choose("cuda", precision).in_use() for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert torch.backends.cudnn.allow_tf32 == tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("Tried to allocate"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")],
)
def test_a_full_card_ends_in_advice(cards, error):
    advice = "GPU 1 ran out of its 8 GiB. Try --set batch_size=8, --device cpu"
    with pytest.raises(ForesegError, match=advice), Hardware.choose().in_use(batch_size=16):
        raise error


def test_a_full_machine_ends_in_advice_and_other_errors_pass():
    cpu = Hardware.choose("cpu")
    with pytest.raises(ForesegError, match="This machine ran out of memory"), cpu.in_use():
        torch.empty(2**58)
    with pytest.raises(RuntimeError, match="negative"), cpu.in_use():
        torch.empty(-1)

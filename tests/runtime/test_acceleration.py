from unittest.mock import MagicMock

import pytest
import torch
from tiny import NEW, OLD, tensors_of, tiny
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.compilers import nop

import foreseg
from foreseg.networks.deeplab import DeepLab
from foreseg.runtime.acceleration import _repeated_blocks, captured, compiling, fused
from foreseg.settings import LoopSettings


def test_four_compilations_cover_29_blocks_of_resnet_101():
    with torch.device("meta"):
        blocks = list(_repeated_blocks(DeepLab(LoopSettings(), 21, "random")))
    assert (len(blocks), len(set(map(repr, blocks)))) == (29, 4)


@pytest.fixture
def compilations():
    """Traces forward and backward as the real compiler does, and counts, but makes no kernels."""
    counter = CompileCounterWithBackend("aot_eager")
    with torch.compiler.set_stance(force_backend=counter):
        yield counter
    torch.compiler.reset()


def test_compiled_steps_equal_eager_ones_and_more_classes_compile_nothing(
    scenes, tmp_path, compilations
):
    settings = tiny(
        "baseline", backbone="resnet18", iterations=2, iterations_per_class=1, batch_size=4
    )
    first = foreseg.train(scenes, tmp_path / "first", classes=OLD, **settings)
    balloon, kite = NEW.split(",")
    eager = foreseg.add(first, scenes, tmp_path / "eager", classes=balloon)
    assert compilations.frame_count == 0
    compiled = foreseg.add(first, scenes, tmp_path / "compiled", classes=balloon, speedup="compile")
    torch.testing.assert_close(tensors_of(compiled), tensors_of(eager), atol=1e-5, rtol=1e-4)
    count = compilations.frame_count
    assert count >= 4  # the student's block, the teacher's, the pseudo-labels and the loss
    foreseg.add(compiled, scenes, tmp_path / "more", classes=kite)
    assert compilations.frame_count == count


def test_a_backward_pass_that_fails_to_compile_runs_eagerly_after_one_line(capsys):
    def refuse(graph, inputs):
        raise RuntimeError("No C compiler.")

    backend = aot_autograd(fw_compiler=nop, bw_compiler=refuse)
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with torch.compiler.set_stance(force_backend=backend), compiling([]):
        fused(lambda x: (x * x).sum())(x).backward()
        fused(lambda x: (x * x * x).sum())(x).backward()
    torch.compiler.reset()
    assert x.grad.tolist() == [2 + 3, 4 + 12]
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Compiling failed")
    assert "No C compiler." in line


def test_after_a_failed_capture_every_batch_is_still_run_once(monkeypatch, capsys):
    cuda, seen = MagicMock(), []
    cuda.graph.return_value.__enter__.side_effect = RuntimeError("operation not permitted")
    monkeypatch.setattr(torch, "cuda", cuda)
    iterate = captured(lambda batch: seen.append(batch) or {"loss": batch})
    assert [iterate(batch)["loss"] for batch in range(6)] == seen == list(range(6))
    (line,) = capsys.readouterr().err.splitlines()
    assert line == "No CUDA graph, so training is slower: operation not permitted."

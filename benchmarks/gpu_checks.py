"""What gpu.py compares: each method and command on a device, beside the CPU and eager mode.

A check takes a `Bench` and an empty folder, and returns its differences in percent. Comparisons
are in fp32, on tiny networks with random weights.
"""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from harness import Row, run_in_process
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

import foreseg
from foreseg.data.scenes import CLASSES, write_scenes
from foreseg.discovery.folder import Discovery
from foreseg.engine.loop import TrainIteration
from foreseg.methods.looping import LoopMethod
from foreseg.methods.registry import BUILT_IN
from foreseg.runtime.console import log
from foreseg.testing.tiny import NEW, OLD, tiny

FROM_CPU, FROM_EAGER = "from CPU %", "from eager %"


class Bench(NamedTuple):
    device: str
    folder: Path
    """Holds the data, and a folder for each check."""

    @property
    def scenes(self) -> Path:
        return self.folder / "scenes"

    @property
    def images(self) -> Path:
        return self.scenes / "images" / "val"

    def write_data(self) -> None:
        write_scenes(self.scenes, train=12, val=6)
        (self.folder / "replay").mkdir()
        for name in CLASSES[1:]:
            (self.folder / "replay" / name).symlink_to(self.images)

    def first_model(self, method: str, out: Path, **changes: Any) -> Path:
        settings = tiny(method, **changes)
        if "replay" in BUILT_IN[method].schema.model_fields:
            settings["replay"] = str(self.folder / "replay")
        return foreseg.train(self.scenes, out, classes=OLD, device=self.device, **settings)

    def later_model(self, first: Path, name: str, **settings: Any) -> Path:
        settings = {"classes": NEW, "device": self.device} | settings
        return Path(foreseg.add(first, self.scenes, first.with_name(name), **settings))


Check = Callable[[Bench, Path], Row]


def weights_apart(ours: Path, theirs: Path, before: Path | None = None) -> float:
    """The distance between two models, as a percentage of what training changed in `theirs`.

    Only tensors that differ count. Those that are new since `before` are measured on their own,
    or they would drown the rest.
    """
    a, b, start = (_weights(model) for model in (ours, theirs, before))
    differing = {name for name in b if not a[name].equal(b[name])}
    kept = {name for name in differing if name in start and start[name].shape == b[name].shape}
    shares = []
    for names in kept, differing - kept:
        apart = math.hypot(*((a[n] - b[n]).norm() for n in names))
        moved = math.hypot(*((b[n] - (start[n] if n in kept else 0)).norm() for n in names))
        shares.append(100 * apart / max(moved, 1e-6))
    return max(shares)


def _weights(model: Path | None) -> dict[str, Tensor]:
    tensors = foreseg.load(model, device="cpu").read("weights") if model else {}
    if faulty := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"{faulty[0]} is not finite")
    return {name: t.double() for name, t in tensors.items() if t.is_floating_point()}


def masks_apart(ours: Path, theirs: Path) -> float:
    """The percentage of pixels that differ between two folders of masks."""
    names = [path.name for path in theirs.glob("*.png")]
    a, b = (np.stack([Image.open(folder / name) for name in names]) for folder in (ours, theirs))
    return 100 * float(np.mean(a != b))


def scores_apart(ours: Path, theirs: Path) -> float:
    """The percentage of pixels that two confusion matrices count differently."""
    a, b = (np.array(json.loads(path.read_bytes())["confusion"]) for path in (ours, theirs))
    return 50 * float(np.abs(a - b).sum() / b.sum())


def clusters_apart(ours: Path, theirs: Path) -> float:
    """The percentage of cells outside the cluster of `theirs` that most overlaps their own."""
    maps = (Discovery.read(folder).read_maps(folder) for folder in (ours, theirs))
    a, b = (np.concatenate([found.cells.ravel() for found in each]) for each in maps)
    return 100 * float(1 - sum(np.bincount(b[a == k]).max() for k in np.unique(a)) / len(a))


class DrawnOnHost(TorchFunctionMode):
    """A GPU gets the CPU's random numbers, so that a seed means the same on both."""

    DRAWS = torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.multinomial, F.dropout

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function not in self.DRAWS:
            return function(*args, **kwargs)
        device = kwargs.pop("device", None) or getattr(args[0], "device", "cpu")
        on_host = (each.cpu() if isinstance(each, Tensor) else each for each in args)
        return function(*on_host, **kwargs).to(device)


def check_method(method: str, bench: Bench, work: Path) -> Row:
    """Both steps in the default precision, and then the later one in each way."""
    has_loop = issubclass(BUILT_IN[method], LoopMethod)
    memory = {"memory": 4} if method in ("alife", "prelearn", "ssul") else {}
    first = bench.first_model(method, work / "first", precision="auto", **memory)
    if not BUILT_IN[method].continual:
        _weights(first)
        return {}
    _weights(bench.later_model(first, "default"))
    later = partial(bench.later_model, first, precision="fp32")
    eager = partial(later, speedup="eager") if has_loop else later
    with DrawnOnHost():
        row = {FROM_CPU: weights_apart(eager("drawn"), eager("cpu", device="cpu"), first)}
    if has_loop:
        row[FROM_EAGER] = weights_apart(later("graph"), eager("eager"), first)
    return row


def check_compiled(method: str, bench: Bench, work: Path) -> Row:
    """On a ResNet-18, since the tiny backbone has no block that repeats."""
    first = bench.first_model(method, work / "first", backbone="resnet18")
    compiled, eager = (bench.later_model(first, way, speedup=way) for way in ("compile", "eager"))
    return {FROM_EAGER: weights_apart(compiled, eager, first)}


_ADD = "add {model} {scenes} --classes kite --out {out}"
_PREDICT = "predict {model} {images} --out {out} --overlays --confidence"
_DISCOVER = "discover {model} {images} --clusters 4 --out {out}"
_EXPORT = "export {model} --onnx {out}.onnx --share {out} --data {scenes}"
_BENCHMARK = "benchmark {scenes} --setup 3-2 --out {out} --config {config}"
COMMANDS = {
    "`train`": ("closed-form", "train {scenes} --out {out} --config {config}", weights_apart),
    "`add`": ("closed-form", _ADD, weights_apart),
    "`add`, imported": ("imported", _ADD, weights_apart),
    "`edit`": ("closed-form", "edit {model} --merge it=house,tree --out {out}", weights_apart),
    "`prepare`": ("mib", "prepare {model} {images} --max-change 100 --out {out}", weights_apart),
    "`predict`": ("closed-form", _PREDICT, masks_apart),
    "`predict --tile`": ("closed-form", f"{_PREDICT} --tile 64", masks_apart),
    "`predict`, DeepLab": ("mib", _PREDICT, masks_apart),
    "`predict`, imported": ("imported", _PREDICT, masks_apart),
    "`eval`": ("closed-form", "eval {model} {scenes} --json {out}", scores_apart),
    "`discover`": ("closed-form", _DISCOVER, clusters_apart),
    "`discover`, DeepLab": ("mib", _DISCOVER, clusters_apart),
    "`info`": ("closed-form", "info {model} --data {scenes}", None),
    "`export`": ("closed-form", _EXPORT, None),
    "`report`": ("prelearn", "report {model} --data {scenes} --images 4 --out {out}.html", None),
    "`benchmark`": ("prelearn", f"{_BENCHMARK} --scored epoch --report", None),
    "`benchmark --dry-run`": ("mib", f"{_BENCHMARK} --dry-run", None),
    "`demo`": ("mib", "demo --out {out}", None),
}
"""The model's method, the command line, and how to compare its `out` with that on the CPU."""


@patch("foreseg.api.demo.write_scenes", lambda folder, **_: write_scenes(folder, train=16, val=4))
@patch.dict("foreseg.api.demo.SETTINGS", iterations=12, iterations_per_class=3)
def check_command(label: str, bench: Bench, work: Path) -> Row:
    """In the default precision, and then in fp32 on both devices."""
    method, line, apart = COMMANDS[label]
    model, config = work / "model", work / "settings.yaml"
    if method == "imported":
        _import(bench, model)
    else:
        config.write_text(json.dumps(tiny(method, precision="auto")))
        bench.first_model(method, model, precision="auto")

    def run(name: str, device: str = bench.device) -> Path:
        places = {"scenes": bench.scenes, "images": bench.images, "model": model, "config": config}
        words = (word.format(out=work / name, **places) for word in line.split())
        run_in_process("foreseg", *words, "--device", device)
        return work / name

    run("default")
    if not apart:
        return {}
    with (
        DrawnOnHost(),
        patch("foreseg.engine.loop.captured", lambda iterate: iterate),  # it could not upload them
        patch("foreseg.runtime.hardware._has_bf16", return_value=False),
    ):
        return {FROM_CPU: apart(run("fp32"), run("cpu", "cpu"))}


def _import(bench: Bench, out: Path) -> None:
    """Also covers `check`, which like `import` takes no device."""
    run_in_process("foreseg", "check", bench.scenes)
    name, weights = "lraspp_mobilenet_v3_large", out.with_suffix(".pt")
    torch.manual_seed(0)
    foreign = torchvision.models.get_model(name, weights_backbone=None, num_classes=4)
    # Without BatchNorm statistics its features would vanish.
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 128, 128)], foreign)
    torch.save(foreign.state_dict(), weights)
    described = "--architecture", name, "--classes", f"background,{OLD}", "--size", "native"
    run_in_process("foreseg", "import", weights, *described, "--out", out)


def check_failed_capture(bench: Bench, work: Path) -> Row:
    """An iteration that reads a value on the host cannot be a CUDA graph."""
    first = bench.first_model("mib", work / "first")

    def reading(update: TrainIteration, padded: Any, iterate: Any = TrainIteration.__call__) -> Any:
        padded.extents.sum().item()
        return iterate(update, padded)

    later = partial(bench.later_model, first, freeze_norm=False)  # dropout needs the generator
    with patch.object(TrainIteration, "__call__", reading), patch.object(log, "warning") as warning:
        fallen_back = later("fallen-back")
    assert "No CUDA graph" in str(warning.call_args_list), "the capture did not fail"
    return {FROM_EAGER: weights_apart(fallen_back, later("eager", speedup="eager"), first)}


def check_full_memory(bench: Bench, work: Path) -> Row:
    """With a third of the memory that a batch took, it is halved. With none, there is advice."""
    folder = bench.first_model("closed-form", work / "first", patches=1000)
    model, images = foreseg.load(folder, device=bench.device), 6 * sorted(bench.images.iterdir())
    with model.hardware.in_use():
        model.predict(images[0])
        torch.cuda.reset_peak_memory_stats()
        model.predict(images)
        torch.cuda.empty_cache()
        held, peak = torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()
        room = held + (peak - torch.cuda.memory_allocated()) / 3
        try:
            torch.cuda.set_per_process_memory_fraction(room / model.hardware.gpu_bytes)
            with patch.object(log, "info") as info:
                masks = np.stack(model.predict(images))
            assert "halved" in str(info.call_args_list), "no batch was halved"
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(0.0)
            with pytest.raises(foreseg.ForesegError, match="ran out of"):
                bench.first_model("finetune", work / "large", crop=1024, batch_size=16)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    on_cpu = np.stack(foreseg.load(folder, device="cpu").predict(images))
    return {FROM_CPU: 100 * float(np.mean(masks != on_cpu))}


def checks(on_gpu: bool) -> dict[str, Check]:
    """By label, the most telling first. Compiling and the card's own faults need a GPU."""
    found = {f"`{name}`": partial(check_method, name) for name in BUILT_IN}
    found |= {label: partial(check_command, label) for label in COMMANDS}
    if on_gpu:
        found |= {"a failed capture": check_failed_capture, "full memory": check_full_memory}
        loops = (n for n, m in BUILT_IN.items() if issubclass(m, LoopMethod) and m.continual)
        found |= {f"`{name}`, compiled": partial(check_compiled, name) for name in loops}
    return found

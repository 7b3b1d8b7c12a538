"""Time foreseg's training iteration beside a plain loop, in one run.

    python benchmarks/train_step.py --device cuda

The plain loop does what the official code of MiB and PLOP does: eager, NCHW, logits upsampled to
the crop, fp16 autocast on a GPU and fp32 on a CPU. A GPU runs the `paper` preset and a CPU the
`cpu` preset, both with random weights.
"""

import copy
import io
import statistics
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from harness import Row, parser_for, scratch_folder, write_table
from PIL import Image

from foreseg.configuration import resolve
from foreseg.data import IGNORE, Sample, open_split
from foreseg.data.mask_files import encode_mask
from foreseg.data.scenes import CLASSES, draw_scene
from foreseg.engine.loop import TrainIteration
from foreseg.engine.run_folder import RunFolder
from foreseg.methods import Step, find_method
from foreseg.networks.deeplab import DeepLab
from foreseg.runtime.files import write_file
from foreseg.runtime.hardware import Hardware

# The method, and the model's outputs before and after the step.
CASES = {
    "first_step": ("finetune", 0, 16),
    "distillation_voc": ("baseline", 16, 21),
    "distillation_ade": ("baseline", 101, 151),
    "plop_voc": ("plop", 16, 21),
    "plop_ade": ("plop", 101, 151),
    "prelearn": ("prelearn", 16, 21),
}
DIGITS = {"plain ms": 0, "foreseg ms": 0, "ratio": 2, "rate from files": 2}


def jpeg_samples(folder: Path, count: int) -> tuple[Sample, ...]:
    """Scenes with the size and about the file weight of VOC's photographs."""
    rng = np.random.default_rng(1)
    write_file(folder / "classes.txt", "\n".join(CLASSES).encode())
    for name in [*(f"train/{number}" for number in range(count)), "val/last"]:
        image, mask = (Image.fromarray(part).resize((500, 375), 0) for part in draw_scene(rng))
        content = io.BytesIO()
        image.save(content, "JPEG", quality=95)
        write_file(folder / f"images/{name}.jpg", content.getvalue())
        write_file(folder / f"masks/{name}.png", encode_mask(np.asarray(mask), len(CLASSES)))
    return open_split(folder, "train").samples


def seconds(action: Callable[[], object], repeats: int, hardware: Hardware) -> float:
    """The time of one `action`: the median of three runs of `repeats` each."""
    times = []
    for _ in range(3 if repeats > 1 else 1):
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        if hardware.is_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times)


def plain_plop(ours: list, theirs: list, labels: torch.Tensor) -> torch.Tensor:
    """Each list has the five feature maps, the small logits and the upsampled ones."""

    def strips(maps: torch.Tensor) -> torch.Tensor:
        squares, parts = maps.square(), []
        for count in 1, 2, 4:
            for band in squares.chunk(count, 2):
                for tile in band.chunk(count, 3):
                    parts += [tile.mean(2).flatten(1), tile.mean(3).flatten(1)]
        return torch.cat(parts, 1)

    (*maps, small, logits), (*targets, teacher_logits) = ours, theirs
    old, p = teacher_logits.shape[1], teacher_logits.softmax(1)
    sure, background = -(p * (p + 1e-8).log()).sum(1) < 2, labels == 0
    filled = torch.where(background, torch.where(sure, p.argmax(1), IGNORE), labels)
    accepted = (sure & background).sum((1, 2)) / (background.sum((1, 2)) + 1e-6)
    losses = F.cross_entropy(logits, filled, ignore_index=IGNORE, reduction="none")
    maps.append(torch.cat([small[:, :1] + small[:, old:].sum(1, True), small[:, 1:old]], 1))
    pairs = zip(maps, targets, strict=True)
    pod = sum((strips(a) - strips(b)).norm(dim=1).mean() for a, b in pairs)
    return (accepted[:, None, None] * losses).mean() + 1e-3 * pod


def plain_iteration(case: str, network: DeepLab, batch, on_gpu: bool) -> Callable:
    name, old, classes = CASES[case]
    device, images, labels = batch.images.device, batch.images.contiguous(), batch.labels
    teacher = copy.deepcopy(network).to(device).eval()
    student = copy.deepcopy(network).to(device).train()
    student.set_rows(0.01 * torch.randn(classes, student.rows.shape[1], device=device))
    optimiser = torch.optim.SGD(student.parameters(), 1e-4, 0.9, weight_decay=1e-4, nesterov=True)
    scaler = torch.amp.GradScaler(enabled=on_gpu)

    def run(model: DeepLab) -> list[torch.Tensor]:
        encoded, stages = (images - model.mean) / model.std, []
        for part, layer in model.backbone.items():
            encoded = layer(encoded)
            if part.startswith("layer"):
                stages.append(encoded)
        pyramid, *rest = model.head
        maps = [branch(encoded) for branch in pyramid.branches]
        maps.append(pyramid.pooled(encoded.mean((2, 3), keepdim=True)).expand_as(maps[0]))
        features = torch.nn.Sequential(pyramid.join, *rest)(torch.cat(maps, 1))
        small = model.classifier(features)
        return [*stages, features, small, F.interpolate(small, labels.shape[1:], mode="bilinear")]

    def iterate() -> None:
        optimiser.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=on_gpu):
            *_, logits = ours = run(student)
            with torch.no_grad():
                theirs = run(teacher) if old else []
            if name == "plop":
                loss = plain_plop(ours, theirs, labels)
            else:
                loss = F.cross_entropy(logits, labels, ignore_index=IGNORE)
            if old and name != "plop":
                target = theirs[-1].softmax(1)
                merged = torch.cat([logits[:, :1], logits[:, old:]], 1).logsumexp(1, keepdim=True)
                log_q = torch.cat([merged, logits[:, 1:old]], 1) - logits.logsumexp(1, keepdim=True)
                loss = loss - 10 * (target * log_q).mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()

    return iterate


@patch("foreseg.engine.batches.DECODED_BYTES", 0)  # every batch comes from files
def measure(
    case: str, samples: tuple[Sample, ...], hardware: Hardware, repeats: int, **changes: object
) -> Row:
    """One case's row. `changes` are to its settings."""
    name, old, classes = CASES[case]
    method_type, on_gpu = find_method(name), hardware.is_gpu
    given = {"speedup": "compile" if on_gpu else "auto"}
    given |= {"init": "mib"} if name == "prelearn" else {}
    given |= {"batch_size": 16} if on_gpu else {}
    defaults = method_type.defaults("paper" if on_gpu else "cpu", "voc")
    settings = resolve(method_type.schema, defaults, given | changes)
    network = DeepLab(settings, old or classes, "random")
    names, labelled = tuple(map(str, range(classes))), tuple(range(max(1, old), classes))
    step = Step(samples, (), labelled, old, names, hardware, RunFolder(Path()))
    method = method_type(copy.deepcopy(network).to(hardware.device), settings, step)
    batches = method.prepare({})
    ready = [padded.to(hardware.device) for padded in batches.training(range(4))]

    plain = plain_iteration(case, network, batches.crop(ready[0]), on_gpu)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        seconds(lambda: [plain() for _ in range(5 if on_gpu else 1)], 1, hardware)
        plain_ms = 1e3 * seconds(plain, repeats, hardware)
    plain = None  # its memory is not ours
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    update = TrainIteration(method, batches)
    update.set_lr(1e-4)
    with update.accelerated(repeats) as iterate:
        start_up = seconds(lambda: list(map(iterate, ready)), 1, hardware)
        method.begin_epoch(1, batches, range(batches.per_epoch))
        selection = (
            seconds(lambda: method.begin_epoch(1, batches, range(batches.per_epoch)), 1, hardware)
            / batches.per_epoch
        )
        on_card, files = cycle(ready), batches.training(range(10**6))
        ours = seconds(lambda: iterate(next(on_card)), repeats, hardware)
        fed = seconds(lambda: iterate(next(files).to(hardware.device)), repeats, hardware)
    ours_ms = 1e3 * (ours + selection)
    row = {"case": case, "plain ms": plain_ms, "foreseg ms": ours_ms, "ratio": plain_ms / ours_ms}
    row |= {"rate from files": ours / fed, "start-up s": start_up}
    if on_gpu:
        row["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
    return row


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device")
    parser.add_argument("--images", type=int, help="default: 512 on a GPU, 48 on a CPU")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--speedup", choices=["compile", "eager"])
    options = parser.parse_args()
    hardware = Hardware.choose(options.device)
    repeats = options.repeats or (20 if hardware.is_gpu else 2)
    changes = {"speedup": options.speedup} if options.speedup else {}
    with scratch_folder() as work, hardware.in_use():
        samples = jpeg_samples(work, options.images or (512 if hardware.is_gpu else 48))
        rows = [measure(case, samples, hardware, repeats, **changes) for case in options.cases]
    write_table(options, rows, part=hardware.device.type, digits=DIGITS, hardware=hardware)


if __name__ == "__main__":
    main()

"""`demo`: a whole continual run on generated scenes, ending in a page."""

from pathlib import Path
from typing import Any

from foreseg import ranks
from foreseg.benchmarking import benchmark
from foreseg.console import say
from foreseg.data import open_split
from foreseg.metrics import percent
from foreseg.model import load
from foreseg.pages import write_page
from foreseg.pictures import overlay, palette
from foreseg.scenes import CLASSES, SIDE, write_scenes

METHODS = {
    "finetune": "trains on the new labels alone",
    "baseline": "adds pseudo-labels and distillation",
    "prelearn": "also learns ahead from what lies unlabelled",
}
FIRST_CLASSES = 3
SETTINGS: dict[str, Any] = {
    "preset": "cpu",
    "backbone": "test_resnet",
    "weights": "random",
    "output_stride": 8,
    "head_width": 48,
    "crop": 96,
    "image_size": SIDE,
    "iterations": 400,
    "iterations_per_class": 25,
    "lr": 0.05,
    "later_lr": 0.01,
    "alpha": 2,
    "embedding_width": 32,
    "anchors": 64,
    "cluster_grid": 4,
    "auxiliary_classes": 12,
}


def demo(out: str | Path = "demo", *, device: str | None = None, **settings: Any) -> Path:
    """Generate scenes, run three methods on them, and return the page that compares them."""
    folder = Path(out)
    scenes, study, page = folder / "scenes", folder / "study", folder / "index.html"
    write_scenes(scenes, train=240, val=60)
    setup = f"{FIRST_CLASSES}-{len(CLASSES) - 1 - FIRST_CLASSES}"
    results = benchmark(
        scenes, study, setup=setup, method=list(METHODS), device=device, **SETTINGS | settings
    )
    models = [load(study / result["model"], device) for result in results]
    samples = sorted(open_split(scenes, "val").samples, key=lambda sample: -len(sample.present))
    rows = []
    for sample in samples[:6]:
        image = sample.read_image()
        masks = [sample.read_mask(), *(model.predict(image) for model in models)]
        grey = image.min(2, keepdims=True).repeat(3, 2)
        rows.append([image, *(overlay(grey, mask) for mask in masks)])
    values = {
        "methods": METHODS,
        "results": results,
        "colours": dict(zip(CLASSES[1:], palette(len(CLASSES))[1:].tolist(), strict=True)),
        "old": CLASSES[1 : 1 + FIRST_CLASSES],
        "new": CLASSES[1 + FIRST_CLASSES :],
        "rows": rows,
        "percent": percent,
    }
    ranks.on_leader(lambda: write_page(page, "demo.html", **values))
    say(f"Open {page} to see the scores and pictures.")
    return page

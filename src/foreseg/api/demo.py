"""`demo`: a class-incremental benchmark on generated scenes, ending in a report."""

from pathlib import Path
from typing import Any

from foreseg.api.benchmark import benchmark
from foreseg.api.report import IMAGES
from foreseg.data.scenes import CLASSES, SIDE, write_scenes
from foreseg.runtime import distributed
from foreseg.runtime.console import log
from foreseg.runtime.outputs import Outputs
from foreseg.studies.reports.page import ReportPage
from foreseg.studies.reports.sources import read_study

METHODS = {
    "finetune": "trains on the new labels alone, and suffers catastrophic forgetting",
    "baseline": "adds pseudo-labels and distillation",
    "prelearn": "also pre-learns features for the objects that are still unlabelled",
}
FIRST_CLASSES = 3
SETTINGS: dict[str, Any] = {
    "preset": "cpu",
    "scored": "epoch",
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
    """Generate scenes, benchmark three methods on them and write a report, with no download.

    Args:
        out: The folder for the scenes, the study and the page.
        device: Such as "cpu" or "cuda:1". By default a GPU, if there is one.
        **settings: Overrides of the demo's settings, such as `iterations`.

    Returns:
        The path of the page, `out/index.html`.
    """
    folder = Path(out)
    scenes, study, page = folder / "scenes", folder / "study", folder / "index.html"
    write_scenes(scenes, train=240, val=60)
    setup = f"{FIRST_CLASSES}-{len(CLASSES) - 1 - FIRST_CLASSES}"
    benchmark(
        scenes, study, setup=setup, method=list(METHODS), device=device, **SETTINGS | settings
    )
    old, new = CLASSES[1 : 1 + FIRST_CLASSES], CLASSES[1 + FIRST_CLASSES :]

    page = distributed.on_rank_zero(lambda: Outputs().free(page))

    def write() -> None:
        report = ReportPage(read_study([study], scenes, with_images=True), None, IMAGES, device)
        Outputs().write(page, report.render("demo.html", methods=METHODS, old=old, new=new))

    distributed.on_rank_zero(write)
    log.info(f"Open {page} to see the scores and pictures.")
    return page

"""`demo`: the main job and a small benchmark on generated scenes, ending in a page."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foreseg.api.add import add
from foreseg.api.benchmark import benchmark
from foreseg.api.predict import predict
from foreseg.api.report import IMAGES
from foreseg.api.train import train
from foreseg.configuration import resolve
from foreseg.data import open_split
from foreseg.data.scenes import CLASSES, SIDE, write_scenes
from foreseg.errors import ForesegError, first_line
from foreseg.methods.closed_form import ClosedForm
from foreseg.runtime import distributed
from foreseg.runtime.console import log
from foreseg.runtime.outputs import Outputs
from foreseg.studies.reports.analysis import PictureRow
from foreseg.studies.reports.page import ReportPage
from foreseg.studies.reports.sources import read_study

METHODS = {
    "finetune": "trains on the new labels alone, and suffers catastrophic forgetting",
    "baseline": "adds pseudo-labels and distillation",
    "prelearn": "also pre-learns features and classifier rows for what is still unlabelled",
}
OLD, NEW = CLASSES[1:4], CLASSES[4:]
SCENES = {"train": 240, "val": 60}
SETTINGS: dict[str, Any] = {
    "setup": f"{len(OLD)}-{len(NEW)}",
    "preset": "cpu",
    "scored": "epoch",
    "backbone": "test_resnet",
    "weights": "random",
    "output_stride": 8,
    "head_width": 48,
    "crop": 80,
    "image_size": SIDE,
    "iterations": 300,
    "iterations_per_class": 22,
    "lr": 0.05,
    "later_lr": 0.01,
    "alpha": 2,
    "embedding_width": 32,
    "anchors": 64,
    "cluster_grid": 4,
    "auxiliary_classes": 12,
}


def demo(out: str | Path = "demo", *, device: str | None = None, **settings: Any) -> Path:
    """On generated scenes, add a class from one image, compare three methods, and write a page.

    The first part uses the default method. It is left out if its backbone cannot be downloaded.

    Args:
        out: The folder for the scenes, the models, the study and the page.
        device: Such as "cpu" or "cuda:1". By default a GPU, if there is one.
        **settings: Overrides of the comparison's settings, such as `iterations` or `seed`.

    Returns:
        The path of the page, `out/index.html`.
    """
    folder = Path(out)
    scenes, study = folder / "scenes", folder / "study"
    distributed.on_rank_zero(lambda: write_scenes(scenes, **SCENES))
    added = _add_from_one_image(folder, device) if _has_default_backbone() else None
    benchmark(scenes, study, method=list(METHODS), device=device, **SETTINGS | settings)

    def write() -> Path:
        report = ReportPage(read_study([study], scenes, with_images=True), None, IMAGES, device)
        page = Outputs().free(folder / "index.html")
        content = report.render("demo.html", methods=METHODS, old=OLD, new=NEW, added=added)
        Outputs().write(page, content)
        return page

    page = distributed.on_rank_zero(write)
    log.info(f"Open {page} to see the scores and pictures.")
    return page


def _has_default_backbone() -> bool:
    settings = resolve(ClosedForm.schema, ClosedForm.defaults("cpu", ""), {})
    try:
        ClosedForm.first_network(settings, len(CLASSES), settings.weights)
    except ForesegError as error:
        log.warning(f"The default method is left out of the demo. {first_line(error)}")
        return False
    return True


def _add_from_one_image(folder: Path, device: str | None) -> dict[str, Any]:
    """Run `train`, `add` and `predict` with their defaults. Returns what the page shows of it."""
    few, one = folder / "few", folder / "one"
    distributed.on_rank_zero(lambda: write_scenes(few, train=10, val=6, seed=1))
    distributed.on_rank_zero(lambda: write_scenes(one, train=1, val=0, seed=2))  # has a balloon
    first = train(few, folder / "first", classes=OLD, device=device)
    second = add(first, one, folder / "second", classes=NEW[0], test=few, device=device)
    files = predict(second, few / "images/val", folder / "masks", device=device)
    rows = [PictureRow(sample) for sample in open_split(few, "val").samples]
    for row, file in zip(rows, sorted(files), strict=True):
        row.add_classes("predicted", np.array(Image.open(file), np.int16))
    return {"rows": rows, "classes": CLASSES, "verdict": second.verdict}

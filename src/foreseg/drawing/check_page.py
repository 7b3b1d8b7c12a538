"""The HTML page that `check` writes: a data set's problems, its classes and sample overlays."""

from collections import Counter

import numpy as np

from foreseg.data.dataset import DatasetScan
from foreseg.data.labelling import CheckedSample
from foreseg.data.mask_files import palette
from foreseg.data.resizing import downscaled
from foreseg.data.sample import RgbImage
from foreseg.data.summary import CheckResult, absent_classes, class_rows, headline
from foreseg.drawing.overlays import overlay
from foreseg.drawing.pages import render_page
from foreseg.runtime.threads import map_ahead

_OVERLAYS = 24
_OVERLAYS_PER_NOTE = 12
_OVERLAY_SIDE = 560


def check_page(scan: DatasetScan, result: CheckResult) -> bytes:
    colours = ["#" + colour.tobytes().hex() for colour in palette(len(scan.classes))]
    return render_page(
        "check.html",
        scan=scan,
        headline=headline(result) if scan.checked else "",
        result=result,
        colours=dict(zip(scan.classes, colours, strict=True)),
        rows=class_rows(result),
        unused=absent_classes(result),
        figures=list(map_ahead(_figure, _choose_samples(scan.checked))),
    )


def _choose_samples(checked: list[CheckedSample]) -> list[CheckedSample]:
    """Samples that have a note, then one for each class, then evenly spaced ones."""
    chosen: dict[int, None] = {}  # an ordered set
    shown: Counter[str] = Counter()
    for index, item in enumerate(checked):
        if any(shown[text] < _OVERLAYS_PER_NOTE for text in item.notes):
            shown.update(item.notes.keys())
            chosen[index] = None
    limit = len(chosen) + _OVERLAYS
    seen = {label for index in chosen for label in checked[index].sample.present}
    spaced = np.linspace(0, len(checked) - 1, min(_OVERLAYS, len(checked))).astype(int).tolist()
    for index in [*spaced, *range(len(checked))]:
        if len(chosen) < limit and not checked[index].sample.present <= seen:
            seen |= checked[index].sample.present
            chosen[index] = None
    chosen |= dict.fromkeys(spaced)
    return [checked[index] for index in list(chosen)[:limit]]


def _figure(item: CheckedSample) -> tuple[CheckedSample, RgbImage]:
    small = downscaled(item.sample, _OVERLAY_SIDE)
    return item, overlay(small.read_image(), small.read_mask())

"""Tiny stand-ins for VOC and for the default networks, for running the manual and benchmarks/."""

import numpy as np
from PIL import Image
from tiny import tiny

from foreseg.api import demo
from foreseg.configuration import PRESETS
from foreseg.data.mask_files import encode_mask
from foreseg.methods.closed_form import ClosedForm


def write_voc(folder, train, val):
    """Each image has every class, in a colour of its own."""
    root = folder / "VOC2012"
    for part in "JPEGImages", "SegmentationClass", "ImageSets/Segmentation":
        (root / part).mkdir(parents=True)
    rng = np.random.default_rng(0)
    colours = rng.integers(0, 256, (21, 3), np.uint8)
    names = [f"2012_{number:06}" for number in range(train + val)]
    for name in names:
        mask = (rng.permutation(25).reshape(5, 5) - 4).clip(0).repeat(8, 0).repeat(8, 1)
        Image.fromarray(colours[mask]).save(root / f"JPEGImages/{name}.jpg")
        (root / f"SegmentationClass/{name}.png").write_bytes(encode_mask(mask, 21))
    (root / "ImageSets/Segmentation/train.txt").write_text("\n".join(names[:train]))
    (root / "ImageSets/Segmentation/val.txt").write_text("\n".join(names[train:]))
    return folder


def shrink_defaults(monkeypatch):
    """Make every method and preset take a tiny network with random weights."""
    values = tiny("prelearn-stats", iterations=2, iterations_per_class=1, batch_size=2)
    for name, preset in PRESETS.items():
        monkeypatch.setitem(PRESETS, name, preset | values)
    for name in "iterations", "iterations_per_class", "batch_size", "crop":
        monkeypatch.setitem(demo.SETTINGS, name, values[name])
    for split, count in ("train", 8), ("val", 4):
        monkeypatch.setitem(demo.SCENES, split, count)
    monkeypatch.setattr(ClosedForm, "defaults", lambda *_: tiny("closed-form"))
    monkeypatch.setattr("foreseg.studies.protocol.TEST_CROP", 32)


def skip_onnx_tracing(monkeypatch):
    """`export --onnx` writes an empty file. Tracing takes seconds, and has tests of its own."""
    monkeypatch.setattr("foreseg.api.export._checked_graph", lambda *_: b"")

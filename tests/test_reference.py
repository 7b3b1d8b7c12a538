"""Seeded first losses of every method, and the default model's predictions, against a record.

A refactoring leaves `reference.json` as it is. After a change that is meant to move the numbers,
`FORESEG_RECORD=1 pytest tests/test_reference.py` writes it again.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from tiny import NEW, OLD, tiny

import foreseg
from foreseg.methods.registry import BUILT_IN

REFERENCE = Path(__file__).with_name("reference.json")
VARIANTS = {
    "ssul": {"memory": 3},
    "alife": {"memory": 4},
    # A student that equals its teacher gets a pooled gradient whose direction is rounding noise.
    "plop": {"freeze_norm": False},
    "rcil": {"freeze_norm": False},
    # prelearn records the contrast, whose ties would reach these predictions through the features.
    "prelearn-stats": {"visual": False, "affinity": False},
    "prelearn without contrast": {"visual": False, "affinity": False, "init": "mib"},
}
SEGMENT_LOSSES = "visual", "affinity", "aux"
"""A processor's last bit decides ties between segments, which moves these by a percent or two.
So it does all of prelearn's later step, whose variant without contrast is held more tightly."""


def assert_as_recorded(name, measured):
    recorded = json.loads(REFERENCE.read_text())
    if os.environ.get("FORESEG_RECORD"):
        recorded[name] = {key: float(f"{value:.6g}") for key, value in measured.items()}
        REFERENCE.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")

    def has_ties(key):
        return key.endswith(SEGMENT_LOSSES) or (name == "prelearn" and key.startswith("later"))

    assert measured == {
        key: pytest.approx(value, rel=0.05 if has_ties(key) else 2e-3, abs=1e-6)
        for key, value in recorded[name].items()
    }


def mean_losses(model, step):
    return {
        f"{step} {path.parent.name} {name}": value
        for path in model.glob("curves/*/points.jsonl")
        for name, value in json.loads(path.read_text().splitlines()[0]).items()
        if name.startswith("loss/")
    }


def predictions(model, scenes):
    """Each class's share of the pixels, and the mean confidence in each quarter of the images."""
    masks, confidences = map(np.stack, foreseg.load(model).predict(scenes, confidence=True))
    shares = np.bincount(masks.ravel(), minlength=6) / masks.size
    quarters = confidences.reshape(len(masks), 2, 64, 2, 64).mean((0, 2, 4)).ravel()
    # Offset by one, so that a rare class's tolerance is in pixels and not relative to its share.
    return {f"1 + share {index}": 1 + float(share) for index, share in enumerate(shares)} | {
        f"confidence {index}": float(mean) for index, mean in enumerate(quarters)
    }


@pytest.mark.parametrize("name", BUILT_IN | VARIANTS)
def test_a_method_computes_what_was_recorded(name, scenes, replay, tmp_path):
    method = name.split()[0]
    settings = tiny(method, **VARIANTS.get(name, {}))
    settings |= {"iterations": 3} if "iterations" in settings else {}
    settings |= {"replay": str(replay)} if method == "recall" else {}
    model = foreseg.train(scenes, tmp_path / "first", classes=OLD, device="cpu", **settings)
    measured = mean_losses(model, "first")
    if BUILT_IN[method].continual:
        model = foreseg.add(model, scenes, tmp_path / "later", classes=NEW, device="cpu")
        measured |= mean_losses(model, "later")
    if method in ("closed-form", "prelearn-stats"):
        measured |= predictions(model, scenes / "images/val")
    assert_as_recorded(name, measured)

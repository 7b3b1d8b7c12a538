"""Settings under which a step takes a fraction of a second, and ways to look inside one."""

import subprocess
import sys

import numpy as np
import torch

from foreseg.cache import digest
from foreseg.configuration import resolve
from foreseg.data import Sample, Split
from foreseg.hardware import Hardware
from foreseg.lesson import Lesson
from foreseg.methods import METHODS
from foreseg.model import Model
from foreseg.run_folder import RunFolder

OLD, NEW = "house,tree,car", "balloon,kite"

_TINY = {
    "backbone": "test_resnet",
    "weights": "random",
    "precision": "fp32",
    "head_width": 16,
    "crop": 32,
    "image_size": 48,
    "batch_size": 4,
    "iterations": 10,
    "iterations_per_class": 3,
    "embedding_width": 8,
    "embedding_stride": 4,
    "cluster_grid": 3,
    "min_confidence": 0.0,
    "auxiliary_classes": 4,
    "side_width": 8,
    "background_clusters": 3,
    "patches": 30,
}


def tiny(method, **changes):
    """Keyword arguments for `foreseg.train`."""
    known = METHODS[method].schema.model_fields
    values = _TINY | ({"backbone": "test_vit"} if "patches" in known else {})
    return {"method": method} | {k: v for k, v in values.items() if k in known} | changes


def flags(settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]


def command(*arguments, launcher=(sys.executable, "-m", "foreseg")):
    return subprocess.run(
        [*launcher, *map(str, arguments)], capture_output=True, text=True, timeout=240
    )


def tensors_of(folder):
    parts = (path.stem for path in folder.glob("*.safetensors"))
    return {f"{part}.{k}": v for part in parts for k, v in Model(folder).read(part).items()}


def assert_same_model(a, b):
    torch.testing.assert_close(tensors_of(a), tensors_of(b), rtol=0, atol=0)


def split_of(classes, pairs):
    """A split of (image, mask) arrays."""

    def sample(number, image, mask):
        mask = np.asarray(mask, np.int16)
        present = frozenset(np.unique(mask[mask > 0]).tolist())
        digests = digest(image.tobytes()), digest(mask.tobytes())
        return Sample(f"{number:04}", lambda: image, lambda: mask, present, *digests)

    samples = tuple(sample(number, *pair) for number, pair in enumerate(pairs))
    return Split(("background", *classes), samples, "arrays", "the test's arrays")


def begun(settings, split, folder, parent=None, labelled=None, hardware=None):
    """A loop method just before its first iteration, and its batches."""
    values = dict(settings)
    method = METHODS[values.pop("method")]
    resolved = resolve(method.schema, {}, values)
    labelled = labelled or range(1, len(split.classes))
    lesson = Lesson(method, "cpu", resolved, split, labelled, parent and Model(parent, "cpu"))
    learner, state = lesson.begin(
        hardware or Hardware.choose("cpu", resolved.precision), RunFolder(folder)
    )
    return learner, learner.prepare(state)

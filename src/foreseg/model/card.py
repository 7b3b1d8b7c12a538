"""The model card, a README.md for the Hub, and the parts of it that `info` prints."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import yaml

from foreseg.data.names import is_freed
from foreseg.engine.metrics import percent
from foreseg.model.description import ModelDescription
from foreseg.runtime.console import printable

CARD = "README.md"

_USE = """\
Install foreseg. `MODEL` is this folder, or its name on the Hugging Face Hub.

```sh
foreseg predict MODEL IMAGES --out DIR --overlays
foreseg add MODEL DATA --out NEW
foreseg export MODEL --onnx FILE
```"""


class CardTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def summary(description: ModelDescription) -> str:
    if description.network == "imported":
        network = "an imported network"
    elif backbone := description.settings.get("backbone"):
        network = f"a {description.network} network on {backbone}"
    else:
        network = f"a {description.network} network"
    count = sum(not is_freed(name) for name in description.classes)
    rejection = f"REJECTED: {' '.join(description.rejected)} " if description.rejected else ""
    return (
        f"{rejection}A segmentation model of {count} classes: {network}, "
        f"with the method {description.method} and the preset {description.preset}."
        + (f" It converts images: {description.conversion}." if str(description.conversion) else "")
    )


def class_table(description: ModelDescription) -> CardTable:
    numbers = (n for n, step in enumerate(description.lineage, 1) for _ in step.added)
    steps = dict(enumerate(numbers, 1))  # by id, since a class may have been renamed
    rows = [
        [name, str(i), str(steps.get(i, 1))]
        for i, name in enumerate(description.classes)
        if not is_freed(name)
    ]
    if not (scores := description.scores):
        return CardTable(["class", "id", "step"], rows)
    rows = [[*row, percent(scores.iou.get(row[0]))] for row in rows]
    return CardTable(["class", "id", "step", "IoU"], rows)


def lineage_table(description: ModelDescription) -> CardTable:
    rows = []
    for number, step in enumerate(description.lineage, 1):
        title = f"{number}. {step.method}"
        if step.recipe.get("labels") == "clusters":
            title += ", model-labelled"
        if step.changes:
            title += f": {'; '.join(step.changes)}"
        counts = str(len(step.added)), f"{step.images:,}", f"{step.seconds:,.0f}"
        device = step.device if step.ranks == 1 else f"{step.ranks} × {step.device}"
        miou = f"{percent(step.scores.miou)} on {step.scores.data}" if step.scores else ""
        rows.append([title, *counts, device, miou])
    return CardTable(["step", "classes added", "images", "seconds", "device", "mIoU"], rows)


def score_line(description: ModelDescription) -> str:
    if not (scores := description.scores):
        return "No scores are stored with this model."
    groups = ""
    if scores.new is not None:
        groups = f" (first step's classes {percent(scores.old)}, later ones {percent(scores.new)})"
    scored = sum(iou is not None for iou in scores.iou.values())
    return (
        f"mIoU {percent(scores.miou)} over {scored} of {len(scores.iou)} classes{groups} "
        f"on {scores.images:,} images of {scores.data}; {scores.protocol}."
    )


def memory_line(description: ModelDescription) -> str:
    if not description.stored_images:
        return "It holds no training images."
    return (
        f"It holds {description.stored_images} of its training images, in memory.safetensors. "
        "foreseg export --share writes a copy without them."
    )


def card(description: ModelDescription) -> str:
    front = {
        "library_name": "foreseg",
        "pipeline_tag": "image-segmentation",
        "tags": ["foreseg", "semantic-segmentation", "continual-learning"],
    }
    parts = [
        f"---\n{yaml.safe_dump(front)}---",
        "# A rejected foreseg model" if description.rejected else "# A foreseg model",
        escaped(f"{summary(description)} {memory_line(description)}"),
        "## Use",
        _USE,
        "## Classes",
        escaped(score_line(description)),
        _markdown(class_table(description)),
        "## Lineage",
        _markdown(lineage_table(description)),
    ]
    return "\n\n".join(parts) + "\n"


def _markdown(table: CardTable) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(escaped, cells)) + " |"

    rule = "|---|" + "---:|" * (len(table.header) - 1)
    return "\n".join([line(table.header), rule, *map(line, table.rows)])


def escaped(text: str) -> str:
    """Markdown that shows `text` as it is, so that a class name cannot become a link or a tag."""
    special = r"[\\`*_\[\]<>|&~$@#]|:(?=//|[\w+-]+:)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", printable(text.replace("\n", " ")))

"""`info`: what a model is, and where it came from."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from foreseg.data.findings import counted
from foreseg.data.used_files import used_files
from foreseg.model import card
from foreseg.model.description import ModelDescription
from foreseg.model.hub import ModelSource
from foreseg.model.image_list import ImageList, read_image_list
from foreseg.runtime.console import log, show_table
from foreseg.runtime.outputs import Outputs

if TYPE_CHECKING:
    from foreseg.data import Data
    from foreseg.model.folder import Model


class ModelInfo(ModelDescription):
    """A model's description, and what else `info` was asked for."""

    images: ImageList | None = None
    """For each step, its images' `name` and `digest`, or `None` if the model has no list."""


def info(
    model: "str | Path | Model",
    *,
    data: "Data | None" = None,
    images: bool = False,
    json: str | Path | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> ModelInfo:
    """Print a model's classes, training steps and scores. Without `data`, it needs no PyTorch.

    Args:
        model: A model folder, a Hub name or a loaded model.
        data: Evaluate on it, as `eval` does. By default, the model's stored scores are shown.
        images: Also list the images that went into each step, but for forgotten ones.
        json: Also write the description to this file.
        device: Where to evaluate: "cpu", "cuda" or "cuda:N". A loaded model keeps its own.
        overwrite: Replace a file at `json` that foreseg did not write, or that has changed.

    Returns:
        The content of `model.json`, with the new scores if `data` is given, and any `images`.
    """
    source = ModelSource.find(model) if isinstance(model, str | Path) else model.source
    outputs = Outputs(source.folder, data, referred=used_files(data), overwrite=overwrite)
    outputs.check(json)
    if data is not None:
        from foreseg.model.folder import opened
        from foreseg.model.scoring import with_scores

        description = with_scores(opened(model, device), data)
    elif isinstance(model, str | Path):
        description = ModelDescription.read(source.folder)
    else:
        description = model.description
    listed = read_image_list(source, description) if images else None
    result = ModelInfo(**dict(description), images=listed)
    if json is not None:
        content = result.model_dump_json(indent=2, exclude=None if images else {"images"})
        outputs.write(json, f"{content}\n".encode())
    show_table(*card.class_table(description), card.summary(description))
    show_table(*card.lineage_table(description), card.score_line(description))
    if listed:
        _show_images(description, listed)
    level = logging.WARNING if description.stored_images else logging.INFO
    log.log(level, card.memory_line(description))
    if not description.scores:
        log.info("--data DATA evaluates it now.")
    return result


def _show_images(description: ModelDescription, images: ImageList) -> None:
    unlisted = []
    for number, (step, listed) in enumerate(zip(description.lineage, images, strict=True), 1):
        if listed is None and step.images:
            unlisted.append(str(number))
        elif listed is not None and step.images:
            title = f"Step {number}: {counted(len(listed), 'image')}"
            if forgotten := step.images - len(listed):
                title += f", and {forgotten:,} forgotten"
            show_table(["image", "digest"], [(i.name, i.digest[:12]) for i in listed], title)
    if unlisted:
        steps = f"step {unlisted[0]}" if len(unlisted) == 1 else f"steps {', '.join(unlisted)}"
        log.warning(
            f"The model has no list of the images of {steps}. Format version 1 kept none, and a "
            "shared copy leaves it out."
        )

"""Copying a model folder: whole, or for others and without what is private."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from foreseg.engine.run_folder import WEIGHTS_DIGEST, Recipe, copy_curves, running
from foreseg.errors import ForesegError
from foreseg.model.contents import UNCHANGED
from foreseg.model.description import ScoreRecord, StepRecord
from foreseg.model.folder import BACKBONE, Model, link_or_copy, write_description, write_model
from foreseg.model.image_list import IMAGE_LIST
from foreseg.model.output_folder import check_apart, is_taken
from foreseg.runtime.console import log
from foreseg.runtime.files import write_file
from foreseg.runtime.paths import without_paths
from foreseg.runtime.tensor_files import checksum
from foreseg.settings import Scope


def write_unchanged(folder: Path, model: Model, recipe: Recipe) -> None:
    """Make `folder` the same model as `model`, as the result of a step that changes nothing."""
    description = model.description
    write_file(folder / UNCHANGED, json.dumps(recipe).encode(), durable=True)
    names = ["weights.safetensors", "state.safetensors"]
    if description.format_version > 1:
        names += [BACKBONE, IMAGE_LIST] if model.source.has(IMAGE_LIST) else [BACKBONE]
    if model.settings.stored_images or description.stored_images:
        names.append("memory.safetensors")
    for name in names:
        link_or_copy(model.source.file(name), folder / name)
    copy_curves(model.folder, folder)
    write_description(folder, description)


def check_target(model: Model, out: Path, overwrite: bool) -> None:
    check_apart(model.folder, out, "--share")
    if is_taken(out, overwrite, "--share"):
        raise ForesegError(f"{out} already holds a model. Replace it with --overwrite.")


def write_copy(model: Model, scores: ScoreRecord | None, out: Path, with_memory: bool) -> None:
    """Copy the weights and the method's state, without curves, paths or traces of single images.

    Those traces are the image list, the state's ledger, the recipes' digests and, unless
    `with_memory`, the exemplars. Data goes unnamed, but for that of the new `scores`.
    """
    description = model.description
    state = {k: v for k, v in model.read("state").items() if not k.startswith("ledger")}
    parts = {"weights": model.read("weights"), "state": state}
    folders = dict.fromkeys(model.settings.names_in(Scope.FOLDER))
    settings = _public_values(description.settings) | folders
    if model.settings.stored_images and with_memory:
        parts["memory"] = model.read("memory")
    elif model.settings.stored_images:
        settings["memory"] = 0  # so that `add` looks for none
    lineage = list(map(_public_step, description.lineage))
    lineage[-1].recipe["tensors"] = checksum(parts["weights"]) + checksum(state)  # its identity
    lineage[-1].scores = scores or lineage[-1].scores
    rejected = ["A gate rejected it."] if description.rejected else []  # its reasons name data
    update = {"settings": settings, "lineage": lineage, "rejected": rejected}
    shared = description.model_copy(update=update)
    with running(out.resolve(), {"copy of": "a model"}, overwrite=False) as run:
        run.publish(partial(write_model, description=shared, parts=parts), out.resolve())
    if images := description.stored_images:
        log.info(f"Wrote {out}, {'with' if with_memory else 'without'} its {images} stored images.")
    else:
        log.info(f"Wrote {out}.")


def _public_step(step: StepRecord) -> StepRecord:
    recipe = {k: v for k, v in step.recipe.items() if k not in ("parent", WEIGHTS_DIGEST)}
    scores = step.scores and step.scores.model_copy(update={"data": "unnamed data"})
    return step.model_copy(update={"recipe": _public_values(recipe), "scores": scores})


def _public_values(values: dict[str, Any]) -> dict[str, Any]:
    """Settings or a recipe, without paths, and without digests that would confirm a file."""
    public = {
        name: re.sub(r", [0-9a-f]{32}$", "", value) if isinstance(value, str) else value
        for name, value in without_paths(values).items()
    }
    if values.get("weights", "pretrained") not in ("pretrained", "random"):
        public["weights"] = "a local file"
    return public

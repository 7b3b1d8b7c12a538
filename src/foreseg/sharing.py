"""A copy of a model folder that is fit to hand to others."""

import os
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from foreseg.description import Description
from foreseg.errors import ForesegError
from foreseg.model import Model, write_model
from foreseg.run_folder import running
from foreseg.settings import Scope
from foreseg.targets import check_apart, is_taken


def check_target(model: Model, out: Path, overwrite: bool) -> None:
    check_apart(model.folder, out, "--share")
    if is_taken(out, overwrite, "--share"):
        raise ForesegError(f"{out} already holds a model. Replace it with --overwrite.")


def write_copy(model: Model, description: Description, out: Path, with_memory: bool) -> None:
    """The weights and the method's state, without curves, paths or, unless asked for, images."""
    parts = {part: model.read(part) for part in ("weights", "state")}
    folders = dict.fromkeys(model.settings.names_in(Scope.FOLDER))
    settings = _without_paths(description.settings) | folders
    if model.settings.stored_images and with_memory:
        parts["memory"] = model.read("memory")
    elif model.settings.stored_images:
        settings["memory"] = 0  # so that `add` looks for none
    lineage = [
        step.model_copy(update={"recipe": _without_paths(step.recipe)})
        for step in description.lineage
    ]
    shared = description.model_copy(update={"settings": settings, "lineage": lineage})
    with running(out.resolve(), {"copy of": "a model"}, overwrite=False) as run:
        run.publish(partial(write_model, description=shared, parts=parts), out.resolve())


def _without_paths(value: Any, key: str = "") -> Any:
    """Each path cut down to its last name. A user's own method may keep one under any `key`."""
    if key in ("classes", "carved"):
        return value
    if isinstance(value, dict):
        return {name: _without_paths(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_paths(inner) for inner in value]
    if isinstance(value, str) and (key == "weights" or _is_path(value)):
        return PureWindowsPath(value).name  # it splits at either kind of slash
    return value


def _is_path(text: str) -> bool:
    path = PureWindowsPath(text)
    return len(path.parts) > 1 and bool(path.anchor or text[0] in "~." or os.path.exists(text))  # noqa: PTH110

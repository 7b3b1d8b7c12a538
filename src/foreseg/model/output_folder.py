"""Whether a model may be written to a folder. Nothing else that a user has is ever replaced."""

import json
import os
from contextlib import suppress
from itertools import count
from pathlib import Path

from foreseg.engine.run_folder import Recipe, differences
from foreseg.errors import ForesegError, OutputConflictError
from foreseg.model.contents import UNCHANGED, foreign_files
from foreseg.model.description import ModelDescription
from foreseg.model.folder import Model
from foreseg.model.hub import DESCRIPTION


def check_apart(source: Path, out: Path, option: str = "--out") -> None:
    """Refuse an output folder that is the input, lies inside it, or contains it."""
    source, out = source.resolve(), out.resolve()
    if source.is_relative_to(out) or out.is_relative_to(source):
        raise ForesegError(f"{source} is the input, which never changes. Choose another {option}.")


def is_taken(out: Path, overwrite: bool, option: str = "--out") -> bool:
    """Whether `out` holds a model that must not be replaced. Raises if it holds anything else."""
    if any("\ud800" <= letter <= "\udfff" for letter in str(out.resolve())):
        raise ForesegError(
            f"The path of {out} is not UTF-8, so a model there could not be loaded. "
            f"Choose another {option}."
        )
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return False
    if not (out / DESCRIPTION).is_file():
        raise ForesegError(f"{out} exists and is not a model. Choose another {option}.")
    if overwrite and (others := foreign_files(out)):
        raise ForesegError(
            f"Replacing {out} would delete {others[0]}, which foreseg did not write or which has "
            f"changed since. Move it, or choose another {option}."
        )
    return not overwrite


def is_done(
    out: Path, recipe: Recipe, source: Path | None, overwrite: bool, defaults: Recipe | None = None
) -> bool:
    """Whether `out` already holds the model of `recipe`. Raises if it holds a different one.

    `defaults` are as in `differences`.
    """
    if source:
        check_apart(source, out)
    if not is_taken(out, overwrite):
        return False
    made_by = ModelDescription.read(out).lineage[-1].recipe
    with suppress(FileNotFoundError, ValueError):
        made_by = json.loads((out / UNCHANGED).read_bytes())
    remedy = "Choose another --out, or replace it with --overwrite."
    if changes := differences(made_by, recipe, defaults):
        raise OutputConflictError(out, f"{out} already holds a different model: {changes}.", remedy)
    try:
        Model(out, "cpu").verify()
    except ForesegError as error:
        raise OutputConflictError(out, str(error), remedy) from error
    return True


def rejected_folder(out: Path, recipe: Recipe) -> Path:
    """`OUT.rejected`, `OUT.rejected-2` and on: the first that is free or has `recipe`'s model."""

    def is_usable(folder: Path) -> bool:
        with suppress(ForesegError):
            if is_done(folder, recipe, None, overwrite=False):
                return not foreign_files(folder) and bool(ModelDescription.read(folder).rejected)
        return not os.path.lexists(folder)

    names = (f"{out.name}.rejected" + (f"-{n}" if n > 1 else "") for n in count(1))
    return next(filter(is_usable, map(out.with_name, names)))


def named(folder: Path) -> Path:
    """`folder` by a path that ends in its name, as "." does not."""
    return folder.resolve() if folder.name in ("", "..") else folder

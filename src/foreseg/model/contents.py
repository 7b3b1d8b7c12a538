"""Which files in a model folder are the model's own. It needs no PyTorch."""

from pathlib import Path

from foreseg.errors import ForesegError
from foreseg.model.card import CARD, card
from foreseg.model.description import ModelDescription
from foreseg.model.hub import DESCRIPTION
from foreseg.model.image_list import IMAGE_LIST
from foreseg.runtime.cache import digest
from foreseg.runtime.files import DRAFTS
from foreseg.runtime.outputs import is_own

UNCHANGED = ".unchanged.json"
"""In a copy of the parent model, the recipe of the step that would have changed nothing."""
_PARTS = (f"{part}.safetensors" for part in ("backbone", "weights", "state", "memory"))
_NAMES = {DESCRIPTION, IMAGE_LIST, UNCHANGED, *_PARTS}
_PATTERNS = "curves/*/points.jsonl", "curves/*/events.out.tfevents.foreseg", ".DS_Store", DRAFTS


def foreign_files(folder: Path) -> list[str]:
    """The files in `folder` that foreseg did not write, or that have changed since.

    That is all of them if its `model.json` is another tool's, or too damaged to tell.
    """
    files = sorted(path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    try:
        description = ModelDescription.read(folder)
    except ForesegError:
        return [path.relative_to(folder).as_posix() for path in files]
    own = {folder / name for name in _NAMES}.union(*map(folder.glob, _PATTERNS))
    if not has_edited_card(folder, description):
        own.add(folder / CARD)
    foreign = (path for path in files if path not in own and not is_own(path))
    return [path.relative_to(folder).as_posix() for path in foreign]


def has_edited_card(folder: Path, description: ModelDescription) -> bool:
    """Whether someone has changed the card, as by adding a licence."""
    if not (folder / CARD).is_file():
        return False
    as_written = description.files.get(CARD), digest(card(description).encode())
    return digest((folder / CARD).read_bytes()) not in as_written

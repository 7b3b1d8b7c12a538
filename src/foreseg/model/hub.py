"""Where a model's files are: in a folder, or on the Hugging Face Hub, fetched as they are read."""

import re
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Self

from foreseg.errors import ForesegError, first_line

DESCRIPTION = "model.json"

_HUB_NAME = re.compile(r"(hf:/*)?((\w[\w.-]*)/\w[\w.-]*)(?:@(.+))?", re.ASCII)


@dataclass(frozen=True)
class ModelSource:
    name: str
    """As the user gave it."""
    folder: Path
    repository: str | None = None
    """For a Hub model. `folder` is then a snapshot in the Hub's cache, downloaded file by file."""

    @classmethod
    def find(cls, model: str | Path) -> Self:
        if not (match := hub_name(model.as_posix() if isinstance(model, Path) else model)):
            return cls(str(model), Path(model))
        failure = f"{model} is no folder here, and cannot be fetched from the Hugging Face Hub"
        folder = fetch(*match, DESCRIPTION, failure)
        if not (folder / DESCRIPTION).is_file():
            raise ForesegError(
                f"{model} on the Hugging Face Hub has no {DESCRIPTION}, so it is not a foreseg "
                "model. `foreseg import` takes models that were trained elsewhere."
            )
        return cls(str(model), folder, match[0])

    def file(self, name: str) -> Path:
        """The path of one of the model's files, which is downloaded first if need be."""
        path, failure = self.folder / name, f"Cannot fetch {name} of {self.name}"
        if self.repository and not path.exists():
            fetch(self.repository, self.folder.name, name, failure)
            if not path.exists():
                raise ForesegError(f"{failure}: it was not uploaded, or the Hub is out of reach.")
        return path

    def has(self, name: str) -> bool:
        """Whether the model has a file that it may lack."""
        with suppress(ForesegError):
            return self.file(name).exists()
        return False


def hub_name(text: str) -> tuple[str, str | None] | None:
    """The repository and revision that `text` names, or `None` if it is a local path.

    `hf:owner/name` is always on the Hub. `owner/name` is not if a path `owner` exists, and is
    refused if it looks like a slip for a path that does.
    """
    if not (match := _HUB_NAME.fullmatch(text)):
        return None
    prefix, repository, owner, revision = match.groups()
    if not prefix and Path(owner).exists():
        return None
    if not (prefix or revision):
        name = Path(repository).name
        holders = [path.parent.name for path in Path().glob(f"*/{name}")]
        for meant in get_close_matches(owner, holders, n=1):
            raise ForesegError(
                f"{text} does not exist. Did you mean {meant}/{name}? For a model on the Hugging "
                f"Face Hub, write hf:{text}."
            )
    return repository, revision


def fetch(repository: str, revision: str | None, name: str, failure: str) -> Path:
    """Download `name` and return the snapshot's folder. An error starts with `failure`."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[name]))
    except Exception as error:  # the client passes on the errors of its HTTP library
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            cause = "it has no such model or revision. For a private one, run `hf auth login`."
        elif isinstance(error, FileNotFoundError):
            cause = "the Hub is out of reach, and its cache on this machine has no copy."
        else:
            cause = first_line(error)
        raise ForesegError(f"{failure}: {cause}") from error

"""The one rule for the files that a command writes for the user.

foreseg replaces a file only if it wrote it and nobody has changed it since, or under `--overwrite`,
and it never replaces an input. It knows its own files by receipts in the cache, so nothing lies
beside them. Without the receipt, as on another machine, a file counts as the user's.
"""

import hashlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import TextIO

from foreseg.errors import ForesegError
from foreseg.runtime.cache import Cache, digest
from foreseg.runtime.files import write_file, writing

RECEIPTS = Cache("receipts", max_bytes=128 * 2**20)
"""256 lists, each line of which is a digest of one file's path and content."""

AnyPath = str | os.PathLike[str]


class Outputs:
    """Writes one command's files. Call `check` before the work, so that a refusal comes early.

    Args:
        inputs: The files and folders that the command reads. Other values, such as `None` or data
            in memory, are passed over.
        referred: The files that the inputs refer to. They are listed only if an output exists.
        overwrite: Also replace files that are the user's, unless they are among the inputs.
    """

    def __init__(
        self, *inputs: object, referred: Iterable[Path] = (), overwrite: bool = False
    ) -> None:
        paths = [Path(given) for given in inputs if isinstance(given, str | os.PathLike)]
        self._inputs = {_identity(path) for path in paths if path.exists()}
        self._referred, self._overwrite = referred, overwrite

    def check(self, *paths: AnyPath | None) -> None:
        """Raise unless each path may be written."""
        for path in paths:
            if path is not None and (objection := self._objection(Path(path))):
                raise ForesegError(f"{path} {objection}")

    def free(self, path: Path, *suffixes: str) -> Path:
        """For a file that the user did not name: `path`, or if that is taken, `<stem>-2` and on.

        Its namesakes with the other `suffixes` are free too.
        """

        def is_free(name: Path) -> bool:
            files = name, *map(name.with_suffix, suffixes)
            return not any(file.exists() and self._objection(file) for file in files)

        numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
        return next(filter(is_free, chain([path], numbered)))

    def write(self, path: AnyPath, content: bytes, *, durable: bool = False) -> None:
        """Write a file atomically, through any link. A pipe or a terminal is written into.

        A file of the user's that has this very content is left as it is.
        """
        if self._objection(path := Path(path)):
            if path.is_file() and path.read_bytes() == content:
                return
            self.check(path)
        with writing(path):
            if stream := standard_stream(path):
                stream.flush()
                with open(stream.fileno(), "wb", closefd=False) as file:
                    file.write(content)
            elif is_stream(path):
                path.write_bytes(content)
            else:  # the receipt comes first, so that a kill leaves no file without one
                _keep(_receipt(path, hashlib.sha256(content).digest(), self._is_among_inputs(path)))
                write_file(_real(path), content, durable=durable)

    def _objection(self, path: Path) -> str | None:
        if not path.exists():
            above = next(folder for folder in _real(path).parents if folder.exists())
            return None if above.is_dir() else f"cannot be written: {above} is not a folder."
        if _identity(path) in self._inputs:
            return "is an input, which is never replaced. Choose another output."
        if is_stream(path):
            return None
        if not path.is_file():
            return "exists, and is not a file. Choose another output."
        own = is_own(path, among_inputs := self._is_among_inputs(path))
        if (among_inputs and not own) or _identity(path) in self._referred_files:
            return "is part of an input, which is never replaced. Choose another output."
        if own or self._overwrite or path.stat().st_size == 0:
            return None
        return (
            "exists, and foreseg did not write it here or it has changed since. "
            "Choose another output, or replace it with --overwrite."
        )

    @cached_property
    def _referred_files(self) -> set[tuple[int, int]]:
        return {_identity(path) for path in self._referred if path.is_file()}

    def _is_among_inputs(self, path: Path) -> bool:
        folders = {*_real(path).parents, *Path(os.path.abspath(path)).parents}  # noqa: PTH100
        return any(_identity(folder) in self._inputs for folder in folders if folder.exists())


def is_own(path: Path, among_inputs: bool = False) -> bool:
    """Whether `Outputs` wrote this file, as it is now.

    With `among_inputs`, only a file that was written into an input folder counts, such as scores
    kept with the data. Any other has become an input since, as predicted masks may.
    """
    if not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        content_hash = hashlib.file_digest(file, "sha256").digest()
        return any(_is_kept(_receipt(path, content_hash, each)) for each in {True, among_inputs})
    return False


def is_stream(path: Path) -> bool:
    """Whether `path` is written into and not replaced: a pipe, a terminal or standard output."""
    return path.is_fifo() or path.is_char_device() or standard_stream(path) is not None


def standard_stream(path: Path) -> TextIO | None:
    """Standard output or error, if `path` leads there as /dev/stdout does."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with suppress(OSError, ValueError):
            if os.path.samestat(path.stat(), os.fstat(stream.fileno())):
                return stream
    return None


def _receipt(path: Path, content_hash: bytes, among_inputs: bool) -> str:
    return digest(str(_real(path)), content_hash, among_inputs)


def _is_kept(receipt: str) -> bool:
    with suppress(OSError):
        return receipt.encode() in (RECEIPTS.folder / receipt[:2]).read_bytes()
    return False


def _keep(receipt: str) -> None:
    """Append `receipt` to its list, and drop the older half of a list that is full."""
    path = RECEIPTS.folder / receipt[:2]
    with suppress(OSError, ForesegError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(f"{receipt}\n".encode())
        if (size := path.stat().st_size) > RECEIPTS.max_bytes // 256:
            write_file(path, path.read_bytes()[size // 2 :])


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name of a file: links, and spellings on a disk that ignores case."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))

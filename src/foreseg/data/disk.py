"""Finding and reading a user's files, with errors that name them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from foreseg.data.limits import MAX_FILE_BYTES
from foreseg.errors import ForesegError
from foreseg.runtime.files import decode_text

_SYSTEM_FOLDERS = "__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"
_SYSTEM_FILES = {*_SYSTEM_FOLDERS, "thumbs.db", "desktop.ini"}
_BLANK_OR_COMMENT = re.compile("#?$|#[ #]")  # "#1 bolt" is a name


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise ForesegError(f"{path}: cannot be read: {error.strerror or error}.") from error


def existing(path: Path) -> Path:
    with reading(path):
        if not path.exists():
            raise ForesegError(f"{path} does not exist.")
    return path


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files under `folder` in name order, without hidden and system files."""
    real = folder.resolve()
    if real in ancestors:  # a symlink loop
        return
    with reading(folder), os.scandir(folder) as found:
        items = sorted((item.name, item.is_dir()) for item in found)
    for name, is_folder in items:
        if name.startswith((".", "~$")) or name.lower() in _SYSTEM_FILES:
            continue
        if is_folder:
            yield from walk(folder / name, ancestors | {real})
        else:
            yield folder / name


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    with reading(path):
        size = path.stat().st_size
        if not path.is_file():
            raise ForesegError(f"{path}: is not an ordinary file.")
        if size > limit:
            raise ForesegError(
                f"{path}: {size / 2**20:,.0f} MiB is over the limit of {limit >> 20:,} MiB "
                "for a file of this kind."
            )
        return path.read_bytes()


def contains_any(path: Path, *markers: bytes, whole: bool = False) -> bool:
    """Whether any of `markers` is in a file, or just in its first or last MiB: a format test."""
    if not path.is_file():
        return False
    with reading(path), path.open("rb") as file:
        ends = file.read(MAX_FILE_BYTES if whole else 2**20)
        file.seek(max(len(ends), path.stat().st_size - 2**20))
        ends = (ends + file.read()).replace(b"\0", b"")  # lets UTF-16 reach read_text's error
    return any(marker in ends for marker in markers)


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    return decode_text(read_bytes(path, limit), path)


def read_lines(path: Path, limit: int = MAX_FILE_BYTES) -> list[tuple[int, str]]:
    """The number and the trimmed text of each line that is not blank or a `#` comment."""
    lines = enumerate(map(str.strip, read_text(path, limit).splitlines()), start=1)
    return [(number, line) for number, line in lines if not _BLANK_OR_COMMENT.match(line)]

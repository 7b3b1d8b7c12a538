"""Atomic writes, and the encoding of the text files that a user writes."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from foreseg.errors import ForesegError

DRAFTS = ".foreseg-*.draft"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path`, such as a full disk, into a clear error."""
    try:
        yield
    except BrokenPipeError:  # the reader has all it wants, as `head` does
        return
    except OSError as error:
        raise ForesegError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact; "
            "fix the cause and give the same command again."
        ) from error


def write_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replace `path` atomically. With `durable`, the content also survives a power cut.

    This is for files inside a folder that foreseg owns. Any other goes through `Outputs`.
    """
    draft = path.with_name(DRAFTS.replace("*", uuid.uuid4().hex))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _delete_drafts(path.parent)
        try:
            while True:
                with draft.open("wb") as file:
                    file.write(content)
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
                with suppress(FileNotFoundError):  # another process took it for a dead one's
                    draft.replace(path)
                    return
        finally:
            draft.unlink(missing_ok=True)


@cache
def _delete_drafts(folder: Path) -> None:
    """Delete what killed processes left, at this process's first write to `folder`."""
    for draft in folder.glob(DRAFTS):
        with suppress(OSError):
            draft.unlink()


def decode_text(content: bytes, where: object) -> str:
    """UTF-8, with or without a byte-order mark. No other encoding is guessed."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ForesegError(f"{where}: is not UTF-8 text. Save it again as UTF-8.") from error
    if "\0" in text:
        raise ForesegError(f"{where}: holds NUL bytes. Save it again as UTF-8 text.")
    return text

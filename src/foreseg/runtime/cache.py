"""A disk cache of bounded size. Nothing that is wrong with it stops a command."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from foreseg.errors import ForesegError
from foreseg.runtime.console import log
from foreseg.runtime.files import DRAFTS, write_file

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: object) -> str:
    """A stable hash of `parts`: bytes, or plain values whose `repr` is stable."""
    hashed = hashlib.sha256()
    for part in parts:
        content = part if isinstance(part, bytes) else ascii(part).encode()
        hashed.update(b"%d:" % len(content))
        hashed.update(content)
    return hashed.hexdigest()[:32]


@dataclass(frozen=True)
class Cache:
    """Bytes by key, under `$FORESEG_CACHE/<name>` or the user's cache folder."""

    name: str
    max_bytes: int

    @property
    def folder(self) -> Path:
        return Path(os.environ.get("FORESEG_CACHE") or user_cache_path("foreseg")) / self.name

    def get(self, key: str) -> bytes | None:
        """`None` if the entry is missing, unreadable or damaged."""
        path, stored = self.folder / key, b""
        with suppress(OSError):
            stored = path.read_bytes()
            os.utime(path)
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if hashlib.sha256(content).digest() == checksum else None

    def put(self, key: str, content: bytes) -> None:
        """Keep `content`, unless the cache is read-only or full."""
        try:
            write_file(self.folder / key, hashlib.sha256(content).digest() + content)
        except ForesegError as error:
            _warn_once(self.folder.parent, getattr(error.__cause__, "strerror", None))

    def delete(self, key: str) -> None:
        """Delete an entry that is private. If that fails, the user is told."""
        if os.path.lexists(path := self.folder / key):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                log.warning(f"{path} cannot be deleted: {error.strerror}. Delete it by hand.")

    def trim(self) -> None:
        """Delete the least recently used entries until the rest fit in `max_bytes`."""
        entries = []
        with suppress(OSError):
            for path in self.folder.iterdir():
                with suppress(FileNotFoundError):  # another run is trimming too
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self.max_bytes and not path.match(DRAFTS):
                with suppress(OSError):
                    path.unlink()


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    log.warning(
        f"Going on without the cache {folder}, which cannot be written: {cause}. That is slower; "
        "set FORESEG_CACHE to another folder."
    )

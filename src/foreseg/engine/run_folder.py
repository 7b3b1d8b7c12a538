"""Where a step keeps its progress until its model is complete.

Training into OUT works in `OUT.unfinished`, which holds a lock, the recipe of the run and its
checkpoint. The model is written there too, and becomes OUT in one rename.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from foreseg.errors import ForesegError, OutputConflictError
from foreseg.runtime import distributed
from foreseg.runtime.console import log
from foreseg.runtime.files import write_file, writing
from foreseg.settings import RETIRED

CURVES = "curves"
Recipe = Mapping[str, Any]
"""Everything that determines a run's result, as plain JSON values."""
WEIGHTS_DIGEST = "weights_digest"
_RECIPE, _LOCK, _DRAFTS = "recipe.json", ".lock", ".*.draft"


@dataclass
class RunFolder:
    path: Path
    started: float = field(default_factory=time.monotonic)
    """A resumed run moves it back, so that `seconds` includes the earlier part."""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def curves(self) -> Path:
        return self.path / CURVES

    def checkpoint(self, stage: str) -> Path:
        return self.path / f"checkpoint-{stage}.safetensors"

    def publish(self, write: Callable[[Path], None], out: Path) -> None:
        """Have `write` fill a new folder, and make that `out`."""
        draft, replaced = self.path / "model", self.path / "replaced"
        with writing(out):
            shutil.rmtree(draft, ignore_errors=True)
            write(draft)
            copy_curves(self.path, draft)
            must_stay = out.is_dir() and (os.path.ismount(out) or out.samefile("."))
            move = _move_files if must_stay else Path.rename
            if out.exists():
                shutil.rmtree(replaced, ignore_errors=True)
                move(out, replaced)
            move(draft, out)


def _move_files(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in list(source.iterdir()):
        shutil.move(path, target)


def copy_curves(source: Path, target: Path) -> None:
    if (source / CURVES).exists():
        shutil.copytree(source / CURVES, target / CURVES, dirs_exist_ok=True)


def unfinished(out: Path) -> Path:
    return out.with_name(f"{out.name}.unfinished")


@contextmanager
def claimed(path: Path) -> Iterator[bool]:
    """Try to lock `path`, and yield whether that worked. A killed process releases the lock."""
    lock = FileLock(path, blocking=False)

    def acquire() -> bool:
        with writing(path.parent), suppress(Timeout):
            lock.acquire()
        return lock.is_locked

    try:
        yield distributed.on_rank_zero(acquire)
    finally:
        lock.release()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`."""
    with claimed(folder / _LOCK) as is_mine:
        if not is_mine:
            raise ForesegError(
                f"Another run is working in {folder}. Wait for it, or choose another --out."
            )
        yield


@contextmanager
def running(
    out: Path, recipe: Recipe, *, overwrite: bool, defaults: Recipe | None = None
) -> Iterator[RunFolder]:
    """Begin or continue the run that makes `out`. Its folder stays only if it can be resumed.

    `defaults` are as in `differences`.
    """
    run = RunFolder(unfinished(out))
    distributed.on_rank_zero(lambda: _check_is_run(run.path))
    with ExitStack() as after_unlocking, locked(run.path):
        distributed.on_rank_zero(lambda: _record(run.path, recipe, overwrite, defaults))
        needed = True
        try:
            yield run
            needed = False
        except ForesegError:
            needed = any(run.path.glob("checkpoint-*")) or (run.path / "replaced").exists()
            raise
        finally:
            if not needed and distributed.rank() == 0:
                after_unlocking.callback(discard, run.path)


def discard(folder: Path) -> None:
    """Delete what a run wrote, and its folder if that was all. The recipe, its mark, goes last."""
    for pattern in "model", "replaced", CURVES, "checkpoint-*", _DRAFTS, _LOCK, _RECIPE:
        for path in folder.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with suppress(OSError):
        folder.rmdir()


def differences(before: Recipe, now: Recipe, defaults: Recipe | None = None) -> str:
    """The entries that differ, in words. Empty if none does.

    A setting that one recipe lacks is newer than it, and counts as having its value in `defaults`.
    """
    one_sided = before.keys() ^ now.keys()
    implied = {"revision": 1, **(defaults or {})}
    unknown = one_sided & {*RETIRED, WEIGHTS_DIGEST}
    pairs = {
        name: (before.get(name, implied.get(name)), now.get(name, implied.get(name)))
        for name in {**before, **now}
        if name not in unknown
    }
    return "; ".join(f"{name} was {a!r}, now {b!r}" for name, (a, b) in pairs.items() if a != b)


def weights_entry(weights: str) -> Recipe:
    """The recipe's entry for the content of a `--weights` file. Empty if `weights` is no file."""
    if weights in ("pretrained", "random") or not (path := Path(weights)).is_file():
        return {}
    status = path.stat()
    return {WEIGHTS_DIGEST: _file_digest(path.resolve(), status.st_size, status.st_ctime_ns)}


@cache
def _file_digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _recorded(folder: Path) -> Recipe | None:
    """The recipe of the run in `folder`, or `None` if it has none that foreseg wrote."""
    with suppress(OSError, ValueError, RecursionError):
        recipe = json.loads((folder / _RECIPE).read_bytes())
        if isinstance(recipe, dict) and ("copy of" in recipe or {"method", "classes"} <= {*recipe}):
            return recipe
    return None


def _check_is_run(folder: Path) -> None:
    is_empty = all(path.name == _LOCK or path.match(_DRAFTS) for path in folder.glob("*"))
    if folder.is_file() or not (is_empty or _recorded(folder)):
        raise ForesegError(
            f"{folder} is in the way, and has no readable {_RECIPE} of a run. "
            "Choose another --out, or move it."
        )


def _record(folder: Path, recipe: Recipe, overwrite: bool, defaults: Recipe | None) -> None:
    """Write the recipe. A different run is dropped, if it has saved nothing or on `overwrite`."""
    before, checkpoints = _recorded(folder) or recipe, list(folder.glob("checkpoint-*"))
    is_older = "revision" in recipe.keys() - before.keys()  # as a run of version 0.1.0 may be
    if is_older:  # it could not choose the entries that it lacks
        before = {**recipe, **before}
    if changes := differences(before, recipe, defaults):
        if checkpoints and not overwrite:
            raise OutputConflictError(
                folder,
                f"{folder} holds an unfinished run that differs from this one: {changes}.",
                "Give the earlier command to continue it, or --overwrite to start again.",
            )
        for checkpoint in checkpoints:
            checkpoint.unlink()
        shutil.rmtree(folder / CURVES, ignore_errors=True)
    elif is_older and checkpoints:
        log.warning(f"{folder} began under an older revision of its method, and continues.")
    write_file(folder / _RECIPE, json.dumps(recipe, indent=2).encode(), durable=True)

"""Removing local paths from what is shared."""

import os
import re
from functools import partial
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any

_PATH_START = r"(?<![\w./\\])"
_ABSOLUTE = rf"{_PATH_START}(/|[A-Za-z]:[/\\])"


def without_paths(value: Any, key: str = "") -> Any:
    """JSON-like `value` with each path cut to its last part. Class names are left as they are.

    Every string is tested, because a user's own method may keep a path under any `key`.
    """
    if key in ("classes", "carved"):
        return value
    if isinstance(value, dict):
        return {name: without_paths(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_paths(inner) for inner in value]
    if isinstance(value, str) and (key == "weights" or _is_path(value)):
        return PureWindowsPath(value).name  # it splits at either kind of slash
    return value


def public_name(source: str) -> str:
    """What a model card calls a data set: its folder's name, without the path."""
    return Path(source).resolve().name if Path(source).exists() else "unnamed data"


def without_folders(text: str, root: str) -> str:
    """`text` for a page: paths in `root` start at its name, and others keep only their own."""
    if Path(root).exists():
        folder = Path(root).absolute() if Path(root).is_dir() else Path(root).absolute().parent
        for spelling in {folder, folder.resolve()} - {Path(folder.anchor)}:
            text = re.sub(
                rf"{_PATH_START}{re.escape(str(spelling))}(?![\w-])",
                lambda _: folder.resolve().name,
                text,
            )
    for start in reversed([found.start() for found in re.finditer(_ABSOLUTE, text)]):
        ends = (start + slash.end() for slash in re.finditer(r"[/\\]", text[start:]))
        if len(folders := list(takewhile(partial(_is_folder, text, start), ends))) > 1:
            text = text[:start] + text[folders[-1] :]
    return text


def _is_folder(text: str, start: int, end: int) -> bool:
    return os.path.isdir(text[start:end])  # noqa: PTH112, since it never raises


def _is_path(text: str) -> bool:
    path = PureWindowsPath(text)
    return len(path.parts) > 1 and bool(path.anchor or text[0] in "~." or os.path.exists(text))  # noqa: PTH110

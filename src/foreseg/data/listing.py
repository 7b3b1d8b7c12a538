"""What a reader hands on: which images there are, and how to get at their labels."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from foreseg.data.names import Legend


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    split: str
    image: Path
    mask: Path


@dataclass(frozen=True)
class Listing:
    layout: str
    legend: Legend
    entries: list[Entry]


Reader = Callable[[Path], Listing | None]

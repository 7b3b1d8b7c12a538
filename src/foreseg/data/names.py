"""Class names, and the tables that tie them to the values in masks."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

BACKGROUND_NAME = "background"
VOID_NAME = "__ignore__"


def class_key(name: str) -> str:
    """What two spellings of a name share, whatever their Unicode form, case and outer spaces."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


@dataclass(frozen=True)
class Legend:
    """What the data says that its mask values mean."""

    source: str = ""
    ids: dict[int, str] = field(default_factory=dict)
    colours: dict[int, str] = field(default_factory=dict)
    """By 0xRRGGBB."""

    @classmethod
    def in_order(cls, source: object, names: Iterable[str]) -> "Legend":
        return cls(str(source), dict(enumerate(names)))

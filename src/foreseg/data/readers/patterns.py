"""The files that `images` or `masks` in foreseg.yaml choose, by a folder's name or a pattern."""

import re
import unicodedata
from collections.abc import Container, Iterable
from pathlib import Path

from foreseg.data.config import CONFIG_FILE
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.matching import Candidate, candidate
from foreseg.data.readers.words import SPLIT_WORD, split_in
from foreseg.errors import ForesegError

_FIELDS = {"id": ".+", "class": "[^/]+", "split": SPLIT_WORD.pattern}
_MAX_WILDCARDS = 3
"""In one name. Matching takes longer with each."""


def is_pattern(text: str) -> bool:
    return "{" in text or "*" in text


def select(
    folder: Folder, files: Iterable[Path], patterns: list[str], ids: Container[str] = ()
) -> list[Candidate]:
    """The `files` that match. Where `{id}` could end in two places, one of `ids` is preferred."""
    regexes = [
        (_compile(pattern, lazy=False), _compile(pattern, lazy=True)) for pattern in patterns
    ]
    chosen = []
    for file in files:
        path = unicodedata.normalize("NFC", folder.relative(file))
        for greedy, lazy in regexes:
            if match := greedy.fullmatch(path):
                found = _with_fields(candidate(folder, file), match)
                if found.label and found.stem not in ids and (other := lazy.fullmatch(path)):
                    shorter = _with_fields(found, other)
                    found = shorter if shorter.stem in ids else found
                chosen.append(found)
                break
    return chosen


def _with_fields(found: Candidate, match: re.Match[str]) -> Candidate:
    fields = match.groupdict()
    if "id" in fields:
        found = found._replace(stem=fields["id"].rpartition("/")[2], is_exact=True)
    if "split" in fields:
        split = split_in(fields["split"].lower())
        found = found._replace(split=split, splits=frozenset({split}))
    return found._replace(label=fields.get("class", ""))


def _compile(pattern: str, *, lazy: bool) -> re.Pattern[str]:
    text = unicodedata.normalize("NFC", pattern).replace("\\", "/").removeprefix("./").strip("/")
    if not is_pattern(text):
        return re.compile(f"(.+/)?{re.escape(text)}/.+", re.IGNORECASE | re.DOTALL)
    if any(len(re.findall(r"\*+|\{(?!split)", name)) > _MAX_WILDCARDS for name in text.split("/")):
        raise ForesegError(
            f"{CONFIG_FILE}: {pattern} has more than {_MAX_WILDCARDS} wildcards in one name."
        )
    regex = ""
    for part in re.split(r"(\{\w*\}|\*\*/|\*+)", text):
        name = part.strip("{}")
        if part.startswith("*"):
            regex += "(?:.+/)?" if part == "**/" else "[^/]*"
        elif part != f"{{{name}}}":
            regex += re.escape(part)
        elif name not in _FIELDS:
            raise ForesegError(
                f"{CONFIG_FILE}: {part} in {pattern} is not one of {{id}}, {{split}}, {{class}}."
            )
        elif f"(?P<{name}>" in regex:
            regex += f"(?P={name})"
        else:
            regex += f"(?P<{name}>{_FIELDS[name]}{'?' if lazy and name == 'id' else ''})"
    # A pattern may end at a folder, or leave out the file's suffix.
    return re.compile(regex + r"(?:\.\w+|/.+)??", re.IGNORECASE | re.DOTALL)

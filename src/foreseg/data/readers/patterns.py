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

_FIELDS = {"id": "[^/]+", "class": "[^/]+", "split": SPLIT_WORD.pattern}
_MAX_WILDCARDS = 3
"""In one name. Matching takes longer with each."""


def is_pattern(text: str) -> bool:
    return "{" in text or "*" in text


def select(
    folder: Folder, files: Iterable[Path], patterns: list[str], ids: Container[str] = ()
) -> list[Candidate]:
    """The `files` that match. Where `{id}` could end in several places, one of `ids` is best."""
    regexes, chosen = list(map(_compile, patterns)), []
    for file in files if patterns else ():
        path = unicodedata.normalize("NFC", folder.relative(file))
        if match := next(filter(None, (regex.fullmatch(path) for regex in regexes)), None):
            chosen.append(_with_fields(candidate(folder, file), _fields(match, ids)))
    return chosen


def _fields(match: re.Match[str], ids: Container[str]) -> dict[str, str]:
    """In a_1_big_cat, `{id}_{class}` may divide at any underscore."""
    fields = match.groupdict()
    if fields.keys() >= {"id", "class"} and fields["id"] not in ids:
        first, second = sorted(("id", "class"), key=match.start)
        gap = match.string[match.end(first) : match.start(second)]
        parts = match.string[match.start(first) : match.end(second)].split(gap or "/")
        for cut in range(1, len(parts) if "/" not in gap else 0):
            other = {first: gap.join(parts[:cut]), second: gap.join(parts[cut:])}
            if other["id"] in ids:
                return fields | other
    return fields


def _with_fields(found: Candidate, fields: dict[str, str]) -> Candidate:
    if "id" in fields:
        found = found._replace(stem=fields["id"], is_exact=True)
    if "split" in fields:
        split = split_in(fields["split"].lower())
        found = found._replace(split=split, splits=frozenset({split}))
    return found._replace(label=fields.get("class", ""))


def _compile(pattern: str) -> re.Pattern[str]:
    text = unicodedata.normalize("NFC", pattern).replace("\\", "/").removeprefix("./").strip("/")
    if not is_pattern(text):
        return re.compile(f"(.+/)?{re.escape(text)}(/.+)?", re.IGNORECASE | re.DOTALL)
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
            regex += f"(?P<{name}>{_FIELDS[name]})"
    if not re.search(r"\.(\w+|\*)$", text):  # it ends at a folder, or leaves out the suffix
        regex += r"(?:\.\w+|/.+)"
    return re.compile(regex, re.IGNORECASE | re.DOTALL)

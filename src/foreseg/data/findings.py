"""The problems, warnings and notes about a data set, collected to be reported together."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from posixpath import commonpath, splitext

from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped

_PROBLEMS_SHOWN = 200
_FOLDERS_SHOWN = 6

Readings = Mapping[str, Mapping[str, object]]
"""The keys of foreseg.yaml for each way to read some data, by a line that describes it."""


def some(items: Iterable[object], most: int = 3) -> str:
    """The first few of `items`, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def question(doubt: str, readings: Readings) -> ForesegError:
    """The refusal of data that can be read in several ways, with the settings for each."""
    blocks = [
        "\n".join(
            [f"# {' '.join(title.split())}"]
            + [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
        )
        for title, keys in readings.items()
    ]
    which = "one of these" if len(blocks) > 1 else "this"
    opening = f"{doubt} Put {which} in a foreseg.yaml in the data's folder:"
    return ForesegError("\n\n".join([opening, *blocks]))


def summarised(paths: Iterable[str]) -> str:
    """Relative paths, with the files of one folder and suffix as one item where they are many."""
    groups = grouped(paths, lambda path: (path.rpartition("/")[0], splitext(path)[1]))
    if len(groups) > _FOLDERS_SHOWN:
        by_suffix = grouped(groups, lambda key: key[1])
        merged = {
            (commonpath(folder for folder, _ in keys) + "/**", suffix): keys
            for suffix, keys in by_suffix.items()
        }
        groups = {key: [p for k in keys for p in groups[k]] for key, keys in merged.items()}
    items = []
    for (folder, suffix), group in groups.items():
        many = f"{folder}/*{suffix} ({len(group):,} files)".lstrip("/")
        items += group if len(group) <= 4 else [many]
    return some(items, 4 * _FOLDERS_SHOWN)


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    """What must change before the data can be used."""
    warnings: list[str] = field(default_factory=list)
    """What may make the model or its scores wrong."""
    assumptions: list[str] = field(default_factory=list)
    """What was assumed about the data as a whole."""
    file_notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each note about single files, the files that it applies to."""
    passed_over: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each reason, the files that are not used, by their path in the data's folder."""
    alarming: set[str] = field(default_factory=set)
    """The reasons in `passed_over` that are warnings."""

    def update(self, other: "Findings") -> None:
        self.problems += other.problems
        self.warnings += other.warnings
        self.assumptions += other.assumptions
        for text, names in other.file_notes.items():
            self.file_notes[text] += names

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record a `ForesegError` as a problem and go on after the block."""
        try:
            yield
        except ForesegError as error:
            self.problems.append(str(error))

    def note_file(self, text: str, name: object, share: float = 0) -> None:
        """Note that `text` holds for the file `name`, or for a `share` of its pixels."""
        pixels = f" ({100 * share:.2g}% of pixels)" if share else ""
        self.file_notes[text].append(f"{name}{pixels}")

    def messages(self) -> list[tuple[int, str]]:
        """The logging level and the text of everything but the problems."""
        notes = [f"{text}: {some(names)}." for text, names in self.file_notes.items()]
        warnings = list(self.warnings)
        for text, paths in self.passed_over.items():
            if text in self.alarming:
                warnings.append(f"{text[0].lower()}{text[1:]}: {summarised(paths)}.")
            else:
                notes.append(f"{text}: {summarised(paths)}.")
        return [
            *((logging.INFO, text) for text in dict.fromkeys(self.assumptions + notes)),
            *((logging.WARNING, f"Warning: {text}") for text in dict.fromkeys(warnings)),
        ]

    def raise_problems(self, source: str) -> None:
        problems = list(dict.fromkeys(self.problems))
        if len(problems) == 1:
            raise ForesegError(problems[0])
        if problems:
            lines = [f"{source} has {len(problems):,} problems:"]
            lines += [f"- {problem}" for problem in problems[:_PROBLEMS_SHOWN]]
            if len(problems) > _PROBLEMS_SHOWN:
                lines.append("`foreseg check --json FILE` lists the rest.")
            raise ForesegError("\n".join(lines))

"""Everything that there is to tell about a data set, gathered so that it is told at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from foreseg.errors import ForesegError

_PROBLEMS_SHOWN = 200


def some(items: Iterable[object], most: int = 3) -> str:
    """The first few of `items`, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    """What must change before the data can be used."""
    assumptions: list[str] = field(default_factory=list)
    """What was taken to be so of the data as a whole."""
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """What was done about single files, and to which."""

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record a `ForesegError` as a problem and go on after the block."""
        try:
            yield
        except ForesegError as error:
            self.problems.append(str(error))

    def remark(self, text: str, name: object, share: float = 0) -> None:
        """Note that `text` holds for the file `name`, or for a `share` of its pixels."""
        self.remarks[text].append(f"{name} ({100 * share:.2g}% of pixels)" if share else str(name))

    def notes(self) -> list[str]:
        return [
            *dict.fromkeys(self.assumptions),
            *(f"{text}: {some(names)}." for text, names in self.remarks.items()),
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

"""Messages and progress on standard error, through the logger "foreseg"; tables on standard output.

Under `torchrun`, ranks other than 0 print only errors.
"""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from operator import length_hint
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

T = TypeVar("T")

SECONDS_BETWEEN_PROGRESS_LINES = 30

_IS_RANK_ZERO = os.environ.get("RANK", "0") == "0"
_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red"}


class _PipeableConsole(Console):
    def on_broken_pipe(self) -> None:
        """Go on in silence once the reader has left. Rich would exit as a failed gate does."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


# Markup and emoji codes are off because class and file names are the user's text.
_stdout = _PipeableConsole(quiet=not _IS_RANK_ZERO, markup=False, emoji=False, highlight=False)
_stderr = _PipeableConsole(stderr=True, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class _Handler(logging.Handler):
    """Prints above any progress bar. Unlike `RichHandler`, it never breaks a path across lines."""

    def emit(self, record: logging.LogRecord) -> None:
        style = _STYLES.get(record.levelno)
        _stderr.print(printable(self.format(record)), style=style, soft_wrap=True)


log = logging.getLogger("foreseg")
"""`info` tells what is being done; `warning` is what the user must read even under `--quiet`."""
log.addHandler(_Handler(logging.NOTSET if _IS_RANK_ZERO else logging.ERROR))
log.setLevel(log.level or logging.INFO)
log.propagate = False


@contextmanager
def log_level(level: int) -> Iterator[None]:
    """Set the logger's level inside the block. Progress is shown at `INFO` and below."""
    previous = log.level
    log.setLevel(level)
    try:
        yield
    finally:
        log.setLevel(previous)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str = "") -> None:
    """Print a table on standard output, with names in its first column and figures after."""
    first, *others = map(printable, header)
    table = Table(
        Column(first, overflow="fold"),
        *(Column(name, justify="right", overflow="fold") for name in others),
    )
    for row in rows:
        table.add_row(*map(printable, row))
    unbounded = _stdout.options.update_width(sys.maxsize)
    if _stdout.measure(table, options=unbounded).minimum > _stdout.width:
        table.padding = 0  # or words would be broken
    if title:
        _stdout.print(printable(title), soft_wrap=True)
    _stdout.print(table)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar, or with occasional log lines if there is no terminal."""
    total = total or length_hint(items) or None
    if not (_IS_RANK_ZERO and log.isEnabledFor(logging.INFO)):
        yield from items
    elif _stderr.is_terminal:
        _, *bar = Progress.get_default_columns()
        columns = TextColumn("{task.description}", markup=False), *bar, MofNCompleteColumn()
        with Progress(*columns, console=_stderr, transient=True) as progress:
            yield from progress.track(items, total=total, description=printable(description))
    else:
        yield from _with_progress_lines(items, description, total)


def _with_progress_lines(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    started = last_line = monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := monotonic()) - last_line < SECONDS_BETWEEN_PROGRESS_LINES:
            continue
        last_line = now
        if total and done <= total:
            left = timedelta(seconds=round((now - started) / done * (total - done)))
            log.info(f"{description}: {done:,}/{total:,}, {left} left")
        else:
            log.info(f"{description}: {done:,}")

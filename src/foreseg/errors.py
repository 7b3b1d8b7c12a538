"""The errors that a user is expected to act on."""

import reprlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError


class ForesegError(Exception):
    """Bad input or a run that cannot go on. The message names the cause and what to do.

    The command line prints it without a traceback and exits with status 2.
    """


class OutputConflictError(ForesegError):
    """A `folder` holds another model or unfinished run. `conflict` says so without the `remedy`."""

    def __init__(self, folder: Path, conflict: str, remedy: str) -> None:
        super().__init__(folder, conflict, remedy)
        self.folder, self.conflict, self.remedy = folder, conflict, remedy

    def __str__(self) -> str:
        return f"{self.conflict} {self.remedy}"


class NothingToLearnError(Exception):
    """A method's `learn` or `edit` raises it, on every rank, if the model would not change.

    The output folder then becomes the same model as the input, with no new step in its lineage.
    """


class GateError(Exception):
    """A model broke `max_drop`, `min_iou` or `max_change`. The exit status is 1.

    Attributes:
        verdict (Verdict): The figures and the problems. Its `model` is the rejected model's folder.
    """

    def __init__(self, message: str, verdict: Any) -> None:
        super().__init__(message, verdict)
        self.verdict = verdict

    def __str__(self) -> str:
        return str(self.args[0])


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    first, *more = (str(error).strip() or repr(error)).splitlines()
    line = more[0] if first.endswith(":") and more else first  # a heading says nothing
    return line.strip()[:300].rstrip(".") + "."


def validation_faults(error: "ValidationError") -> str:
    """Pydantic's first few findings, each as "key.subkey = value: what is wrong", on one line."""
    faults = []
    for fault in error.errors()[:5]:
        key = ".".join(map(str, fault["loc"])) or "the content"
        value = "" if fault["type"] == "missing" else f" = {reprlib.repr(fault['input'])}"
        faults.append(f"{key}{value}: {fault['msg']}")
    return "; ".join(faults) + "."

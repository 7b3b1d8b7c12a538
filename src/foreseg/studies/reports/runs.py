"""A run as a report sees it: its entry of `results.json`, its models and its training curves."""

import re
from collections.abc import Iterable
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from foreseg.engine.curves import Point, read_curves
from foreseg.errors import ForesegError
from foreseg.methods.registry import METHODS
from foreseg.model.description import ModelDescription
from foreseg.runtime.grouping import grouped
from foreseg.runtime.paths import without_paths
from foreseg.settings import LoopSettings, Scope
from foreseg.studies.plan import DEFAULT_ORDER
from foreseg.studies.results import RunResult, StepResult

_PATH = re.compile(r"(?<![^:=])(?:[A-Za-z]:(?=[\\/]))?[^:=\\/]*[\\/][^:=]*")
"""A part of a label such as "recall:replay=/data/web" that has a slash, with any drive letter."""


class ReportedRun:
    """`number` tells apart the methods whose labels are equal once their paths are shortened."""

    def __init__(self, result: RunResult, folder: Path, number: int = 1) -> None:
        self.result, self.folder = result, folder
        self.method_name = result["method"].partition(":")[0]
        self.label = without_folders(result["method"]) + (f" ({number})" if number > 1 else "")
        self.is_joint = self.method_name in METHODS and not METHODS[self.method_name].continual
        self.classes, self.old_classes = list(result["iou"]), result["old_classes"]
        self.model_folders = [folder / step["model"] for step in result["steps"]]
        self.shown_settings = {k: without_folders(v) for k, v in result["settings"].items()}

    @property
    def comparable_settings(self) -> dict[str, Any]:
        """The settings that runs must share to be averaged, on whichever machine they ran."""
        ignored = {"seed", *LoopSettings.names_in(Scope.NONE)}
        return {name: value for name, value in self.shown_settings.items() if name not in ignored}

    @property
    def default_settings(self) -> dict[str, Any]:
        """They stand in for the settings that are newer than a run."""
        method = METHODS.get(self.method_name)
        return method.schema.field_defaults() if method else {}

    @cached_property
    def class_groups(self) -> list[list[str]]:
        """The classes that each step adds. The first group has the background."""
        classes, first = self.classes, self.old_classes
        size = int(self.result["setup"].partition("-")[2])
        return [classes[:first], *(classes[i : i + size] for i in range(first, len(classes), size))]

    def step_index(self, step: StepResult) -> int:
        """Its place in the setup, from 0. The one step of joint training counts as the last."""
        return sum(group[-1] in step["iou"] for group in self.class_groups) - 1

    @cached_property
    def curves(self) -> dict[int, dict[str, list[Point]]]:
        """The training curves as `curves[step index][stage]`, for the models that have any."""
        found = {}
        for folder in self.model_folders:
            try:
                stages = read_curves(folder / "curves")
                stages = {n: sorted(p, key=itemgetter("iteration")) for n, p in stages.items()}
            except (ValueError, KeyError, TypeError) as error:
                raise ForesegError(
                    f"{folder / 'curves'} is damaged: {error!r}. Delete it; the model stays whole."
                ) from error
            if stages:
                found[len(ModelDescription.read(folder).lineage) - 1] = stages
        return found


def runs_by(
    key: Literal["method", "setup", "order"], runs: Iterable[ReportedRun]
) -> dict[str, list[ReportedRun]]:
    return grouped(runs, lambda run: run.result[key])


def setup_title(setup: str, order: str) -> str:
    title = f"Setup {setup}" if setup else "The model"
    return title if order == DEFAULT_ORDER else f"{title}, order {order}"


def without_folders(value: Any) -> Any:
    """A label or a setting with each path shortened to its last name, for a page that is shared.

    Any text with a slash is taken for a path, as `weights` always is: a study may come from
    another machine, where a relative path existed that does not exist here.
    """
    if isinstance(value, str):
        return _PATH.sub(lambda path: without_paths(path[0], "weights"), value)
    return without_paths(value)

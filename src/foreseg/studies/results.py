"""The schema of a study's `results.json`, and its mIoU averaged over runs."""

import json
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, NotRequired

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt
from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12

from foreseg.engine.metrics import (
    Scores,
    Spread,
    forgetting,
    harmonic_mean,
    mean_iou,
    mean_over_steps,
)
from foreseg.errors import ForesegError, validation_faults
from foreseg.runtime.console import log, show_table
from foreseg.runtime.grouping import grouped

RESULTS, STUDY = "results.json", "study.json"
MIOU_KEYS = "old", "new", "all"
SUMMARIES = {"harmonic": "harmonic", "mean_over_steps": "over steps", "forgetting": "forgetting"}
"""The keys that follow from a run's other scores, and their headings."""
MIN_TRAINING_RECALL = 50
"""A later step has not converged if its `training_recall` is lower."""


class ProtocolRecord(TypedDict):
    """How a run was trained and evaluated. Results compare only if these are equal."""

    data: str
    """A digest of the images and masks."""
    layout: str
    train_images: int
    test_images: int
    split: str
    view: str
    """How the test images are resized and cropped."""
    background: str
    mode: str
    """Either "overlapped" or "disjoint"."""


class StepResult(TypedDict):
    """The evaluation of the model that one step produced."""

    model: str
    """Its folder, relative to the study's."""
    iou: dict[str, float | None]
    """In percent, by class name in id order. `None` for a class with no test pixel."""


class RunId(TypedDict):
    """What identifies a run within a study."""

    method: str
    """The method's label, such as "prelearn:beta=1"."""
    setup: Annotated[str, Field(pattern=r"^([1-9]\d*-[1-9]\d*)?$")]
    """Such as "15-1". It is empty in the report of a single model."""
    order: str
    seed: int


class RunResult(RunId, StepResult):
    """One entry of `results.json`. Its scores, `model` and `iou` are those of the last step."""

    old: float | None
    """The mIoU of the first step's classes, with the background."""
    new: float | None
    all: float | None
    all_without_background: float | None
    """The mean of the other classes. On ADE20K, background pixels are also left unscored."""
    harmonic: NotRequired[float | None]
    """The harmonic mean of `old` and `new`. This and the next two are filled in on reading."""
    mean_over_steps: NotRequired[float | None]
    """The mean of `all` after each step. `None`, like `forgetting`, if one step was evaluated."""
    forgetting: NotRequired[float | None]
    training_recall: NotRequired[list[float]]
    """For each later step trained by gradient descent: the mean recall of its own classes on its
    own training images, in percent. Version 0.1.0 did not record it."""
    converged: NotRequired[bool]
    """False if any `training_recall` is too low. It is filled in on reading."""
    old_classes: PositiveInt
    """The number of classes in the first step, with the background."""
    confusion: list[list[NonNegativeInt]]
    """Pixel counts: `confusion[truth][prediction]`."""
    steps: Annotated[list[StepResult], Field(min_length=1)]
    """The steps that were evaluated."""
    seconds: float
    """The training time of all steps."""
    protocol: ProtocolRecord
    preset: str
    settings: dict[str, Any]


run_key: Callable[[RunId], tuple[Any, ...]] = itemgetter(*RunId.__annotations__)


def run_result(
    run: RunId,
    steps: Mapping[str, Scores],
    training_recall: Sequence[float],
    seconds: float,
    protocol: ProtocolRecord,
    preset: str,
    settings: dict[str, Any],
) -> RunResult:
    """`steps` has the scores of each evaluated step, by its model's folder."""
    *_, (model, last) = steps.items()
    result: RunResult = {
        **run,
        "model": model,
        "iou": last.iou,
        "old": last.old,
        "new": last.new,
        "all": last.miou,
        "all_without_background": last.miou_on_foreground,
        "training_recall": [round(recall, 1) for recall in training_recall],
        "old_classes": last.old_classes,
        "confusion": last.confusion.tolist(),
        "steps": [{"model": folder, "iou": scores.iou} for folder, scores in steps.items()],
        "seconds": round(seconds, 1),
        "protocol": protocol,
        "preset": preset,
        "settings": settings,
    }
    return _completed(result)


def _completed(result: RunResult) -> RunResult:
    """Set the scores that follow from the others, which version 0.1.0's files lack or differ in."""
    steps = [step["iou"] for step in result["steps"]]
    result["harmonic"] = harmonic_mean(result["old"], result["new"])
    result["mean_over_steps"], result["forgetting"] = mean_over_steps(steps), forgetting(steps)
    result["converged"] = all(r >= MIN_TRAINING_RECALL for r in result.get("training_recall", ()))
    if result["protocol"]["layout"] != "ade20k":
        result["all_without_background"] = mean_iou(list(result["iou"].values())[1:])
    return result


def _checked(result: RunResult) -> RunResult:
    classes, confusion = list(result["iou"]), result["confusion"]
    if {len(confusion), *map(len, confusion)} != {len(classes)}:
        raise ValueError("a confusion matrix does not fit its classes")
    if result["old_classes"] > len(classes):
        raise ValueError("a setup does not fit its classes")
    if any(list(step["iou"]) != classes[: len(step["iou"])] for step in result["steps"]):
        raise ValueError("a step has other classes than its run")
    return _completed(result)


_RESULTS_FILE = pydantic.TypeAdapter(
    dict[str, list[Annotated[RunResult, pydantic.AfterValidator(_checked)]]],
    config=pydantic.ConfigDict(allow_inf_nan=False, extra="allow"),
)


def read_json(path: Path) -> dict[str, Any]:
    """One of a study's files, or an empty dict if it does not exist yet."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ForesegError(f"{path} is damaged: {error}. Delete it; the models stay.") from error


def read_results(folder: Path) -> list[RunResult]:
    runs = read_json(folder / RESULTS).get("runs", [])
    try:
        return _RESULTS_FILE.validate_python({"runs": runs})["runs"]
    except pydantic.ValidationError as error:
        raise ForesegError(
            f"{folder / RESULTS} is damaged: {validation_faults(error)} Delete it and give the "
            "benchmark command again, which reuses the models."
        ) from error


def miou_columns(layout: str) -> dict[str, str]:
    """The keys of a `RunResult` that tables show, and their headings."""
    extra = {"all_without_background": "150 classes"} if layout == "ade20k" else {}
    return {key: key for key in MIOU_KEYS} | extra


def summary_columns(results: Sequence[RunResult]) -> dict[str, str]:
    """Those of `SUMMARIES` that any of `results` has."""
    return {k: name for k, name in SUMMARIES.items() if any(r.get(k) is not None for r in results)}


def convergence_notes(results: Iterable[RunResult]) -> list[str]:
    """For each setup in which some methods have not converged, a sentence that names them."""
    unconverged = (result for result in results if not result.get("converged", True))
    return [
        f"Not converged on {setup}: {', '.join(dict.fromkeys(run['method'] for run in runs))}. "
        f"A later step ended with under {MIN_TRAINING_RECALL}% recall of its own classes on its "
        "own training images, so it may need more iterations or a higher later_lr."
        for setup, runs in grouped(unconverged, itemgetter("setup")).items()
    ]


class RunAverage:
    """Each mIoU's mean and standard deviation over `count` runs, and their mean training time."""

    def __init__(self, runs: Sequence[Mapping[str, Any]], keys: Iterable[str]) -> None:
        self.count = len(runs)
        self.miou = {key: Spread.of([run[key] for run in runs]) for key in keys}
        self.converged = all(run.get("converged", True) for run in runs)
        self.seconds = statistics.mean(run["seconds"] for run in runs)

    @property
    def means(self) -> dict[str, float | None]:
        """In the form of one run, so that averages can be averaged in turn."""
        means = {key: spread.mean for key, spread in self.miou.items()}
        return means | {"seconds": self.seconds, "converged": self.converged}

    def marked(self, method: str) -> str:
        """The name for its row in a table."""
        return method if self.converged else f"{method} (not converged)"


def show_results(results: Sequence[RunResult]) -> None:
    """Print one row for each method and setup, averaged over class orders and seeds.

    The summaries get a second table, so that both fit a terminal of 80 columns.
    """
    protocol = results[0]["protocol"]
    columns, summaries = miou_columns(protocol["layout"]), summary_columns(results)
    rows, summary_rows = [], []
    for (method, setup), runs in grouped(results, itemgetter("method", "setup")).items():
        average = RunAverage(runs, columns)
        scores = map(str, average.miou.values())
        rows.append([average.marked(method), setup, *scores, f"{average.seconds:.0f}"])
        summary_rows.append([method, setup, *map(str, RunAverage(runs, summaries).miou.values())])
    backbones = ", ".join(dict.fromkeys(result["settings"]["backbone"] for result in results))
    title = f"mIoU on {protocol['split']}, {protocol['view']}, {protocol['mode']}; {backbones}"
    if len(orders := dict.fromkeys(result["order"] for result in results)) > 1:
        title += f"; over the orders {', '.join(orders)}"
    show_table(["method", "setup", *columns.values(), "seconds"], rows, title)
    if summaries:
        show_table(["method", "setup", *summaries.values()], summary_rows)
    for note in convergence_notes(results):
        log.warning(note)

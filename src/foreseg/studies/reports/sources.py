"""Reads what a report is about: a study, several parts of one, or a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from foreseg.data import Data, Sample, open_split
from foreseg.data.scenario import class_ids, relabel
from foreseg.engine.metrics import Scores
from foreseg.engine.run_folder import differences
from foreseg.errors import ForesegError
from foreseg.model.folder import DESCRIPTION, Model
from foreseg.model.scoring import WHOLE, score, without_freed
from foreseg.runtime.console import log
from foreseg.runtime.grouping import grouped
from foreseg.studies import results
from foreseg.studies.plan import DEFAULT_ORDER
from foreseg.studies.protocol import StudyProtocol
from foreseg.studies.reports.runs import ReportedRun, runs_by, without_folders
from foreseg.studies.results import RESULTS, STUDY, ProtocolRecord, RunId, run_result


@dataclass(frozen=True)
class ReportSource:
    title: str
    summary: str
    runs: list[ReportedRun]
    test_samples: Callable[[Sequence[str]], Sequence[Sample]] | None
    """Gives the test samples labelled for a model with these classes. `None` without the data."""
    left_out: list[str] = field(default_factory=list)
    model: Model | None = None
    """Set in the report of a single model."""

    @property
    def protocol(self) -> ProtocolRecord:
        return self.runs[0].result["protocol"]


def is_model(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def read_model(model: Model, data: Data | None) -> ReportSource:
    """A model as a study of one run. Without `data`, it is evaluated on no images."""
    described, classes = model.description, model.classes
    if data is None:
        confusion = np.zeros((len(classes), len(classes)), np.int64)
        scores = Scores(tuple(classes), confusion, 1 + len(described.lineage[0].added), WHOLE, 0)
        layout, test_samples = "", None
        left_out = ["Scores, predictions and all else that needs labelled images: give --data."]
    else:
        split = open_split(data, "val", conversion=model.conversion)
        scores, samples = score(model, split, WHOLE), relabel(split, class_ids(split, classes))
        layout, test_samples, left_out = split.layout, lambda _: samples, []
    protocol = ProtocolRecord(
        data="", layout=layout, train_images=0, test_images=scores.images,
        split="val", view=WHOLE, background="", mode="",
    )  # fmt: skip
    run = RunId(method=described.method, setup="", order=DEFAULT_ORDER, seed=model.settings.seed)
    seconds = sum(step.seconds for step in described.lineage)
    result = run_result(
        run, {".": scores}, [], seconds, protocol, described.preset, described.settings
    )
    title = f"The model {model.source.repository or model.folder.resolve().name}"
    backbone = without_folders(model.settings.backbone)
    count = len(without_freed(scores).classes) - 1
    summary = f"{described.method} on {backbone}, with {count} classes."
    runs = [ReportedRun(result, model.folder)]
    return ReportSource(title, summary, runs, test_samples, left_out, model)


def read_study(folders: Sequence[Path], data: Data | None, *, with_images: bool) -> ReportSource:
    """Merge the runs of `folders`. A run that is in several is taken from the first."""
    found = [run for folder in folders for run in _read_runs(folder)]
    _check_comparable(found)
    copies = grouped(found, lambda run: results.run_key(run.result))
    runs, left_out = _number_equal_labels([first for first, *_ in copies.values()]), []
    if repeats := len(found) - len(runs):
        left_out.append(f"Repeats of a run in a later folder: {repeats}. Each run counts once.")

    record, protocol = runs[0].result["protocol"], None
    if data is not None:
        protocol = _open_data(data, record)
    elif with_images and not (protocol := _open_recorded_data(folders, record)):
        left_out.append(
            "Predictions, feature fitness and segments: the study's data was not found. "
            "Give it with --data."
        )
    methods, setups = runs_by("method", runs), runs_by("setup", runs)
    counts = {"run": len(runs), "method": len(methods), "setup": len(setups)}
    summary = "; ".join(f"{n} {noun}s" if n > 1 else f"1 {noun}" for noun, n in counts.items())
    backbones = ", ".join(dict.fromkeys(run.shown_settings.get("backbone", "") for run in runs))
    summary += f". {record['train_images']:,} training images, {record['mode']}; {backbones}."
    title = "The study " + " + ".join(dict.fromkeys(folder.resolve().name for folder in folders))
    return ReportSource(title, summary, runs, protocol.tests_on if protocol else None, left_out)


def _read_runs(folder: Path) -> list[ReportedRun]:
    if is_model(folder):
        raise ForesegError(f"{folder} is a model, which gets a report of its own. Name it alone.")
    if not folder.is_dir():
        found = "is a file. Name its folder" if folder.exists() else "does not exist"
        raise ForesegError(f"{folder} {found}.")
    if not (folder / RESULTS).exists() and not (folder / STUDY).exists():
        raise ForesegError(f"{folder} has neither a study's {RESULTS} nor a model's {DESCRIPTION}.")
    if not (finished := results.read_results(folder)):
        raise ForesegError(f"{folder} has no finished run yet.")
    return [ReportedRun(result, folder) for result in finished]


def _check_comparable(runs: Sequence[ReportedRun]) -> None:
    """All runs must share the protocol, a method's its settings, and an order's its classes."""
    methods, orders = runs_by("method", runs), runs_by("order", runs)
    for run in runs:
        method, order = run.result["method"], run.result["order"]
        first, of_method, of_order = runs[0], methods[method][0], orders[order][0]
        defaults = run.default_settings
        if changes := differences(dict(first.result["protocol"]), dict(run.result["protocol"])):
            other, what = first, "protocols"
        elif changes := differences(
            of_method.comparable_settings, run.comparable_settings, defaults
        ):
            other, what = of_method, f"settings for {method}"
        elif of_order.classes != run.classes:
            other, what, changes = of_order, f"classes for the order {order}", "their names differ"
        else:
            continue
        where = " and ".join(dict.fromkeys([str(other.folder), str(run.folder)]))
        raise ForesegError(
            f"The runs of {where} have different {what}, so they do not belong in one table: "
            f"{changes}. Give each a report of its own."
        )


def _number_equal_labels(runs: Sequence[ReportedRun]) -> list[ReportedRun]:
    numbers = {
        method: number
        for same_label in grouped(runs, lambda run: run.label).values()
        for number, method in enumerate(runs_by("method", same_label), 1)
    }
    return [ReportedRun(run.result, run.folder, numbers[run.result["method"]]) for run in runs]


def _open_data(data: Data, record: ProtocolRecord) -> StudyProtocol:
    holdout, disjoint = "hold-out" in record["split"], record["mode"] == "disjoint"
    protocol = StudyProtocol.open(data, holdout=holdout, disjoint=disjoint)
    if changes := differences(dict(record), dict(protocol.record)):
        raise ForesegError(f"{protocol.train.source} is not the data of this study: {changes}.")
    return protocol


def _open_recorded_data(folders: Sequence[Path], record: ProtocolRecord) -> StudyProtocol | None:
    """The data at the path in a folder's `study.json`, if it is still there and unchanged."""
    for source in dict.fromkeys(results.read_json(f / STUDY).get("source") for f in folders):
        try:
            if isinstance(source, str):
                return _open_data(Path(source), record)
        except ForesegError as error:
            log.warning(str(error))
    return None

"""Trains and evaluates a study's runs in its folder. Several jobs can share one folder."""

import json
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import sleep
from typing import Any, Literal

import numpy as np
from filelock import FileLock

from foreseg.data import Sample
from foreseg.data.scenario import class_ids, relabel
from foreseg.engine.inference import Predictor
from foreseg.engine.metrics import Confusion, Scores
from foreseg.engine.run_folder import Recipe, claimed, differences
from foreseg.errors import ForesegError, OutputConflictError
from foreseg.methods.looping import LoopMethod
from foreseg.model.description import ScoreRecord
from foreseg.model.folder import Model, write_description
from foreseg.model.scoring import count_confusion
from foreseg.model.step_trainer import StepTrainer
from foreseg.networks.base import Network
from foreseg.runtime import distributed
from foreseg.runtime.cache import digest
from foreseg.runtime.console import log
from foreseg.runtime.files import write_file, writing
from foreseg.runtime.hardware import Hardware
from foreseg.runtime.tensor_files import checksum
from foreseg.settings import Scope
from foreseg.studies import results
from foreseg.studies.plan import MethodSpec, PlannedRun, first_step_folder
from foreseg.studies.protocol import StudyProtocol
from foreseg.studies.results import RESULTS, STUDY, RunResult, read_json, read_results, run_key

EvaluateAfter = Literal["last", "step", "epoch"]
WAIT_SECONDS = 5
RECALL_IMAGES = 100
"""The most training images on which a step's convergence is judged."""


@dataclass(frozen=True)
class Study:
    folder: Path
    protocol: StudyProtocol
    scored: EvaluateAfter | None
    device: str | None

    def check(self, specs: Sequence[MethodSpec]) -> dict[str, Any]:
        """The content of `study.json` with `specs` added.

        Raises if the folder has another protocol, or other settings under one of their labels.
        """
        record = self._recorded() or {"protocol": self.protocol.record, "methods": {}}
        pairs: dict[str, tuple[Recipe, ...]] = {
            "protocol": (record["protocol"], dict(self.protocol.record))
        }
        finished = {result["method"] for result in read_results(self.folder)}
        for spec in specs:
            now = spec.recorded_settings
            defaults = spec.method.schema.field_defaults()
            if spec.label not in finished:  # settings can be corrected until they have a result
                record["methods"][spec.label] = now
            pairs[spec.label] = record["methods"].setdefault(spec.label, now), now, defaults
        for name, pair in pairs.items():
            if changes := differences(*pair):
                raise ForesegError(
                    f"{self.folder} holds a study with a different {name}, which does not "
                    f"compare with this one: {changes}. Choose another --out."
                )
        return record

    def _recorded(self) -> dict[str, Any]:
        """What `study.json` holds so far. Raises if the folder has another tool's files."""
        record = read_json(self.folder / STUDY)
        is_ours = {
            STUDY: {"protocol", "methods"} <= record.keys(),
            RESULTS: read_results(self.folder),
        }
        for name in is_ours:
            if (self.folder / name).exists() and not is_ours[name]:
                raise ForesegError(
                    f"foreseg did not write {self.folder / name}. Choose another --out, or move it."
                )
        return record

    def register(self, specs: Sequence[MethodSpec], source: Path | None) -> None:
        """Write `study.json`: the protocol, each label's settings, and the path of the data."""
        with self._shared_files_lock():
            self._write(STUDY, self.check(specs) | {"source": source and str(source.resolve())})

    def run_all(self, runs: Sequence[PlannedRun]) -> list[RunResult]:
        """Do each run that no other job holds, and return the results of those that finished."""
        pending, failures = list(runs), []

        def attempt(run: PlannedRun) -> bool:
            try:
                return self._try_run(run)
            except ForesegError as error:  # a run that diverges must not stop the others
                failures.append(f"{run}: {error}")
                log.warning(f"Failed: {failures[-1]}")
                return True

        while pending := [run for run in pending if not attempt(run)]:
            sleep(WAIT_SECONDS)
        if failures:
            heading = f"{len(failures)} of {len(runs)} runs failed."
            raise ForesegError("\n".join([heading, *failures]))
        done = {run_key(r): r for r in distributed.on_rank_zero(lambda: read_results(self.folder))}
        return [done[key] for run in runs if (key := run_key(run.id)) in done]

    def scores_steps(self, run: PlannedRun) -> bool:
        """Whether every step of `run` is evaluated, and not only the last."""
        return self.scored != "last" if self.scored else not run.spec.method.slow_to_score

    def _try_run(self, run: PlannedRun) -> bool:
        """Returns False if `run` must wait, because another job is training its first step."""
        with claimed(self.folder / ".locks" / digest(str(run))) as acquired:
            if not acquired:
                log.info(f"{run} is left to the job that is running it.")
                return True
            with claimed(self.folder / ".locks" / run.folders[0].name) as acquired:
                if not acquired:
                    return False
                log.info(str(run))
                models = [self._train_first_step(run)]
            for step, folder in enumerate(run.folders[1:], 1):
                trainer = run.trainer(step, parent=models[-1])
                if self.scored == "epoch":
                    trainer = replace(trainer, evaluate=self._epoch_evaluator(run, trainer.classes))
                models.append(self._train(trainer, folder))
            self._record(run, models)
        return True

    def _train_first_step(self, run: PlannedRun) -> Model:
        """Train or reuse the shared checkpoint; add the method's exemplars or extra layers."""
        own, shared = run.spec, run.shared_trainer
        model = self._train(shared, run.folders[0])
        same_network = own.method.network_type is shared.method.network_type
        if same_network and own.settings == own.settings.without_memory():
            return model
        trainer = run.trainer(0, shared_first_step=model)
        return self._train(trainer, first_step_folder(trainer))

    def _train(self, trainer: StepTrainer, folder: Path) -> Model:
        try:
            return Model(trainer.run(self.folder / folder, self.device), self.device)
        except OutputConflictError as error:  # a benchmark has no --overwrite to suggest
            remedy = f"Delete {error.folder} to train it again."
            raise ForesegError(f"{error.conflict} {remedy}") from error

    def _epoch_evaluator(
        self, run: PlannedRun, classes: Sequence[str]
    ) -> Callable[[Network], dict[str, float]]:
        hardware = Hardware.choose(self.device, run.spec.settings.precision)
        samples = self.protocol.tests_on(classes)

        def evaluate(network: Network) -> dict[str, float]:
            confusion = count_confusion(Predictor(network, hardware), samples, len(classes))
            scores = self._scores(run, classes, confusion, len(samples))
            means = {"iou/old": scores.old, "iou/new": scores.new, "iou/all": scores.miou}
            return {name: mean for name, mean in means.items() if mean is not None}

        return evaluate

    def _evaluate(self, run: PlannedRun, model: Model) -> Scores:
        samples = self.protocol.tests_on(model.classes)
        return self._scores(run, model.classes, self._confusion(model, samples), len(samples))

    def _training_recall(self, run: PlannedRun, step: int, model: Model) -> float:
        """The mean recall of a step's classes on some of its training images, in percent."""
        data = run.protocol.trains_on(run.trained_scenario, step)
        labelled = run.trained_scenario.steps[step]
        ids = {i: own for i, own in class_ids(data, model.classes).items() if i in labelled}
        samples = relabel(data, ids)[:: math.ceil(len(data.samples) / RECALL_IMAGES)]
        confusion = self._confusion(model, samples, "training", step)
        shown = [own for own in ids.values() if confusion[own].any()]
        return 100 * statistics.fmean(confusion[own, own] / confusion[own].sum() for own in shown)

    def _confusion(self, model: Model, samples: Sequence[Sample], *which: object) -> Confusion:
        """Cached by the network and `which` samples, so a shared first step is evaluated once."""
        network = model.read_network()  # `model.predictor` would keep every step in memory
        architecture = model.settings.model_dump(include=network.schema.names_in(Scope.FIRST))
        weights, precision = checksum(network.state_dict()), model.settings.precision
        key = digest(weights, model.classes, sorted(architecture.items()), precision, *which)
        name = f"scores/{key}.json"
        if cached := distributed.on_rank_zero(lambda: read_json(self.folder / name)):
            return np.array(cached["confusion"], np.int64)
        predictor = Predictor(network, model.hardware)
        confusion = count_confusion(predictor, samples, len(model.classes))
        distributed.on_rank_zero(lambda: self._write(name, {"confusion": confusion.tolist()}))
        return confusion

    def _scores(
        self, run: PlannedRun, classes: Sequence[str], confusion: Confusion, images: int
    ) -> Scores:
        old_classes = 1 + len(run.scenario.steps[0])
        return Scores(tuple(classes), confusion, old_classes, self.protocol.record["view"], images)

    def _record(self, run: PlannedRun, models: Sequence[Model]) -> None:
        """Evaluate each step's model, and write to `results.json` and the last model's card."""
        last, protocol = models[-1], self.protocol.record
        steps = {
            model.folder.relative_to(self.folder).as_posix(): self._evaluate(run, model)
            for model in (models if self.scores_steps(run) else [last])
        }
        later = list(enumerate(models))[1:] if issubclass(run.spec.method, LoopMethod) else []
        recalls = [self._training_recall(run, step, model) for step, model in later]
        seconds = sum(step.seconds for step in last.description.lineage)
        settings = run.spec.settings.model_dump(mode="json")
        result = results.run_result(
            run.id, steps, recalls, seconds, protocol, run.spec.preset, settings
        )

        def write() -> None:
            if len(run.trained_scenario.steps) > 1:  # a first step is shared by several runs
                scores = ScoreRecord.of(steps[result["model"]], protocol["split"])
                write_description(last.folder, last.description.scored(scores))
            with self._shared_files_lock():
                latest = {run_key(r): r for r in [*read_results(self.folder), result]}
                self._write(RESULTS, {"runs": list(latest.values())})

        distributed.on_rank_zero(write)

    @contextmanager
    def _shared_files_lock(self) -> Iterator[None]:
        with writing(self.folder), FileLock(self.folder / ".locks" / "files"):
            yield

    def _write(self, name: str, content: dict[str, Any]) -> None:
        write_file(self.folder / name, json.dumps(content).encode(), durable=True)

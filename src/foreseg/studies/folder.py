"""The folder that a study fills. Any number of jobs may work in it at once."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import sleep
from typing import Any, Literal

import numpy as np
from filelock import FileLock

from foreseg import ranks
from foreseg.cache import digest
from foreseg.console import say
from foreseg.errors import ForesegError
from foreseg.files import write_file, writing
from foreseg.hardware import Hardware
from foreseg.inference import Predictor
from foreseg.lesson import Lesson
from foreseg.metrics import Confusion, Scores
from foreseg.model import Model, ScoreRecord, write_description
from foreseg.networks.base import Network
from foreseg.run_folder import claimed, differences, unfinished
from foreseg.studies.plan import Entrant, Run, filed
from foreseg.studies.protocol import Protocol
from foreseg.studies.results import RESULTS, STUDY, Result, identity, read_json, read_results
from foreseg.tensor_files import checksum

Scored = Literal["last", "step", "epoch"]
WAIT_SECONDS = 5


@dataclass(frozen=True)
class Study:
    folder: Path
    protocol: Protocol
    scored: Scored | None
    device: str | None

    def check(self, entrants: Sequence[Entrant]) -> dict[str, Any]:
        """`study.json` with `entrants` added. It holds one protocol, and one meaning a label."""
        record = {"protocol": self.protocol.record, "methods": {}} | read_json(self.folder / STUDY)
        pairs = {"protocol": (record["protocol"], self.protocol.record)}
        scored = {result["method"] for result in read_results(self.folder)}
        for entrant in entrants:
            now = entrant.meaning
            if entrant.label not in scored:  # a typo that never got a result binds nothing
                record["methods"][entrant.label] = now
            pairs[entrant.label] = record["methods"].setdefault(entrant.label, now), now
        for name, pair in pairs.items():
            if changes := differences(*pair):
                raise ForesegError(
                    f"{self.folder} holds a study with a different {name}, which does not "
                    f"compare with this one: {changes}. Choose another --out."
                )
        return record

    def enter(self, entrants: Sequence[Entrant], source: Path | None) -> None:
        """Record the protocol, what each label stands for, and where `report` finds the data."""
        with self._turn():
            self._write(STUDY, self.check(entrants) | {"source": source and str(source.resolve())})

    def work(self, runs: Sequence[Run]) -> list[Result]:
        """Do each run that no other job is doing, and return the results of those that are done."""
        pending, failures = list(runs), []

        def is_settled(run: Run) -> bool:
            try:
                return self._see_to(run)
            except ForesegError as error:  # one that diverges must not hold up the rest
                failures.append(f"{run}: {error}")
                say(f"Failed: {failures[-1]}")
                return True

        while pending := [run for run in pending if not is_settled(run)]:
            sleep(WAIT_SECONDS)
        if failures:
            raise ForesegError(
                "\n".join([f"{len(failures)} of {len(runs)} runs failed.", *failures])
            )
        done = {identity(r): r for r in ranks.on_leader(lambda: read_results(self.folder))}
        keys = ((r.entrant.label, r.setup, r.order, r.entrant.settings.seed) for r in runs)
        return [done[key] for key in keys if key in done]

    def scores_steps(self, run: Run) -> bool:
        return self.scored != "last" if self.scored else not run.entrant.method.slow_to_score

    def _see_to(self, run: Run) -> bool:
        """False while another job is at the first step that `run` needs."""
        with claimed(self.folder / ".locks" / digest(str(run))) as is_mine:
            if not is_mine:
                say(f"{run} is left to the job that is at it.")
                return True
            with claimed(self.folder / ".locks" / run.first_folder.name) as is_mine:
                if not is_mine:
                    return False
                say(str(run))
                models = [self._first_step(run)]
            for step, folder in list(enumerate(run.folders()))[1:]:
                lesson = run.lesson(step, parent=models[-1])
                if self.scored == "epoch":
                    lesson = replace(lesson, examine=self._examiner(run, lesson.classes))
                models.append(self._teach(lesson, folder))
            result = self._result(run, models if self.scores_steps(run) else models[-1:])
            ranks.on_leader(lambda: self._record(result))
        return True

    def _first_step(self, run: Run) -> Model:
        """The shared one, or that with what the method adds to it: a memory, or a wider network."""
        own, twin = run.entrant, run.entrant.twin
        model = self._teach(run.lesson(0, twin), run.first_folder)
        same_network = own.method.network_type is twin.method.network_type
        if same_network and not own.settings.model_dump().get("memory"):
            return model
        lesson = run.lesson(0, twin=model)
        return self._teach(lesson, filed(lesson))

    def _teach(self, lesson: Lesson, folder: Path) -> Model:
        out = self.folder / folder
        try:
            return Model(lesson.teach(out, self.device), self.device)
        except ForesegError as error:
            advice = f"deleting {out if out.exists() else unfinished(out)}"
            if "--overwrite" not in str(error):
                raise
            raise ForesegError(f"{error} In a study, {advice} takes its place.") from error

    def _examiner(self, run: Run, classes: Sequence[str]) -> Any:
        hardware = Hardware.choose(self.device, run.entrant.settings.precision)

        def examine(network: Network) -> dict[str, float]:
            confusion = self.protocol.confusion(Predictor(network, hardware), classes)
            scores = self._scores(run, classes, confusion)
            means = {"iou/old": scores.old, "iou/new": scores.new, "iou/all": scores.miou}
            return {name: mean for name, mean in means.items() if mean is not None}

        return examine

    def _result(self, run: Run, models: Sequence[Model]) -> Result:
        *_, last = scores = [self._scores(run, m.classes, self._confusion(m)) for m in models]
        if len(run.taught.steps) > 1:  # a first step belongs to several runs
            record = ScoreRecord.of(last, self.protocol.record["split"])
            described = models[-1].description.scored(record)
            ranks.on_leader(lambda: write_description(models[-1].folder, described))
        steps = [
            {"model": model.folder.relative_to(self.folder).as_posix(), "iou": own.iou}
            for model, own in zip(models, scores, strict=True)
        ]
        return {
            "method": run.entrant.label,
            "setup": run.setup,
            "order": run.order,
            "seed": run.entrant.settings.seed,
            "old": last.old,
            "new": last.new,
            "all": last.miou,
            "all_without_background": last.miou_without_background,
            "seconds": round(sum(step.seconds for step in models[-1].description.lineage), 1),
            **steps[-1],
            "old_classes": last.old_classes,
            "confusion": last.confusion.tolist(),
            "steps": steps,
            "protocol": self.protocol.record,
            "preset": run.entrant.preset,
            "settings": run.entrant.settings.model_dump(mode="json"),
        }

    def _scores(self, run: Run, classes: Sequence[str], confusion: Confusion) -> Scores:
        old_classes, view = 1 + len(run.scenario.steps[0]), self.protocol.record["view"]
        images = len(self.protocol.tests_on(classes))
        return Scores(tuple(classes), confusion, old_classes, view, images)

    def _confusion(self, model: Model) -> Confusion:
        """Kept under the network's checksum, so that none is scored twice."""
        described = model.settings.model_dump(include={"crop", "patches", "precision"})
        name = f"scores/{digest(checksum(model.read('weights')), model.classes, described)}.json"
        if kept := ranks.on_leader(lambda: read_json(self.folder / name)):
            return np.array(kept["confusion"], np.int64)
        predictor = Predictor(model.read_network(), model.hardware)  # the model would hold on to it
        confusion = self.protocol.confusion(predictor, model.classes)
        ranks.on_leader(lambda: self._write(name, {"confusion": confusion.tolist()}))
        return confusion

    def _record(self, result: Result) -> None:
        with self._turn():
            results = {identity(r): r for r in [*read_results(self.folder), result]}
            self._write(RESULTS, {"runs": list(results.values())})

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """To change a file that all jobs share."""
        with writing(self.folder), FileLock(self.folder / ".locks" / "files"):
            yield

    def _write(self, name: str, content: dict[str, Any]) -> None:
        write_file(self.folder / name, json.dumps(content).encode(), durable=True)

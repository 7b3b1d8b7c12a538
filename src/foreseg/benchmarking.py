"""`benchmark`: the paper's protocol on fully labelled data."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from foreseg import ranks
from foreseg.cache import digest
from foreseg.configuration import (
    explicit_values,
    look_up,
    parse_assignments,
    resolve,
)
from foreseg.console import say, show_table
from foreseg.data import Data, hold_out, open_split
from foreseg.data.sample import Split
from foreseg.errors import ForesegError
from foreseg.files import write_file
from foreseg.hardware import Hardware
from foreseg.lesson import Lesson
from foreseg.methods import METHODS, Method
from foreseg.metrics import percent
from foreseg.model import Model
from foreseg.run_folder import differences, locked
from foreseg.scenario import Names, Scenario, class_order, holding, listed
from foreseg.scoring import centre_crops, score
from foreseg.settings import Scope, Settings

HOLD_OUT = 0.2
TEST_CROP = 512
Result = dict[str, Any]
"""One entry of `results.json`."""


@dataclass(frozen=True)
class Entrant:
    """A method with its settings, under the label that it was given, such as "prelearn:beta=1"."""

    label: str
    method: type[Method]
    settings: Settings


def benchmark(
    data: Data,
    out: str | Path,
    *,
    setup: Names,
    seeds: int = 1,
    disjoint: bool = False,
    order: Names | None = None,
    holdout: bool = False,
    config: str | Path | None = None,
    device: str | None = None,
    **settings: Any,
) -> list[Result]:
    """Run each method through each setup, with `seeds` seeds from `seed` on, and score it.

    `settings` are `method` (one or several; "name:setting=value" is a variant), `preset`, and
    settings, which go to each method that knows them. With `holdout`, a fifth of the training
    images is scored instead of `val`, and not trained on. Returns this call's entries of
    `out/results.json`; those of earlier calls stay in the file, and their models are reused.
    """
    explicit = explicit_values(config, settings)
    labels = listed(explicit.pop("method", "prelearn"))
    preset = explicit.pop("preset", "paper" if Hardware.choose(device).is_gpu else "cpu")
    if seeds < 1 or not labels or not listed(setup):
        raise ForesegError("A benchmark needs at least one method, one setup and one seed.")
    train, test = _splits(data, holdout)
    classes = class_order(order, train)
    scenarios = {name: Scenario.of(name, classes, disjoint=disjoint) for name in listed(setup)}
    for name, scenario in scenarios.items():
        _check_steps(name, scenario, train)
    entrants = _entrants(labels, preset, train.layout, explicit)
    protocol = {
        "data": digest(*((s.image_digest, s.mask_digest) for s in train.samples + test.samples)),
        "split": "20% hold-out of train" if holdout else "val",
        "view": f"centre crop of {TEST_CROP} px",
        "background": "scored where the data has any",
        "mode": "disjoint" if disjoint else "overlapped",
        "order": [train.classes[index] for index in classes],
    }
    study = Study(Path(out), train, test, preset, protocol, device)
    with locked(study.folder):
        kept = ranks.on_leader(lambda: study.enter(entrants))
        results = []
        for offset, entrant, name in product(range(seeds), entrants, scenarios):
            seeded = entrant.settings.model_copy(update={"seed": entrant.settings.seed + offset})
            result = study.run(replace(entrant, settings=seeded), name, scenarios[name])
            kept[_key(result)] = result
            results.append(result)
            ranks.on_leader(lambda: study.write("results.json", {"runs": list(kept.values())}))
    show_results(results, with_150=train.layout == "ade20k")
    return results


@dataclass(frozen=True)
class Study:
    folder: Path
    train: Split
    test: Split
    preset: str
    protocol: dict[str, Any]
    device: str | None

    def run(self, entrant: Entrant, setup: str, scenario: Scenario) -> Result:
        """`train`, then `add` again and again, then `eval`."""
        method, settings = entrant.method, entrant.settings
        say(f"{entrant.label} on {setup}, seed {settings.seed}")
        old_classes = 1 + len(scenario.steps[0])
        if not method.continual:
            scenario = Scenario((sum(scenario.steps, ()),))
        folder = self._first_step(entrant, scenario)
        runs = (
            self.folder / re.sub(r"[^\w.=-]+", "_", entrant.label) / f"{setup}-seed{settings.seed}"
        )
        model = Model(folder, self.device)
        for step, labelled in enumerate(scenario.steps[1:], 1):
            view = self._view(scenario, step)
            lesson = Lesson(method, self.preset, settings, view, labelled, model)
            model = Model(lesson.teach(runs / f"step{step:02}", self.device), self.device)

        images = holding(range(1, len(self.test.classes)), self.test.samples)
        test = replace(self.test, samples=centre_crops(images, TEST_CROP))
        scores = replace(score(model, test, self.protocol["view"]), old_classes=old_classes)
        return {
            "method": entrant.label,
            "setup": setup,
            "seed": settings.seed,
            "old": scores.old,
            "new": scores.new,
            "all": scores.miou,
            "all_without_background": scores.miou_without_background,
            "seconds": round(sum(step.seconds for step in model.description.lineage), 1),
            "model": model.folder.relative_to(self.folder).as_posix(),
            "iou": scores.iou,
            "protocol": self.protocol,
            "preset": self.preset,
            "settings": settings.model_dump(mode="json"),
        }

    def _first_step(self, entrant: Entrant, scenario: Scenario) -> Path:
        """Filed under its recipe, so that runs with the same first step train it once."""
        method = METHODS.get(entrant.method.first_step_as or "", entrant.method)
        settings = resolve(method.schema, entrant.settings.model_dump(), {})
        lesson = Lesson(method, self.preset, settings, self._view(scenario, 0), scenario.steps[0])
        name = f"{method.name}-{digest(lesson.recipe)[:10]}"
        return lesson.teach(self.folder / "first-steps" / name, self.device)

    def _view(self, scenario: Scenario, step: int) -> Split:
        return replace(self.train, samples=scenario.trains_on(step, self.train.samples))

    def enter(self, entrants: Sequence[Entrant]) -> dict[tuple[str, str, int], Result]:
        """Record what each label stands for, and return the results so far.

        A folder holds one protocol, and a label keeps its settings for good.
        """
        plan = self._read("study.json")
        for entrant in entrants:
            settings = entrant.settings
            idle = {"seed", *settings.names_in(Scope.NONE)}
            entry = settings.model_dump(mode="json", exclude=idle)
            for name, now in ("protocol", self.protocol), (entrant.label, entry):
                if changes := differences(plan.setdefault(name, now), now):
                    raise ForesegError(
                        f"{self.folder} holds a study with a different {name}, which does not "
                        f"compare with this one: {changes}. Choose another --out."
                    )
        self.write("study.json", plan)
        return {_key(run): run for run in self._read("results.json").get("runs", [])}

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_file(self.folder / name, json.dumps(content, indent=2).encode(), durable=True)

    def _read(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise ForesegError(
                f"{path} is damaged: {error}. Delete it; the models stay."
            ) from error


def show_results(results: Sequence[Result], *, with_150: bool = False) -> None:
    """One row for each method and setup: the mean over seeds, and its standard deviation."""
    columns = {"old": "old", "new": "new", "all": "all"}
    if with_150:
        columns["all_without_background"] = "150 classes"
    groups = defaultdict(list)
    for result in results:
        groups[result["method"], result["setup"]].append(result)
    rows = []
    for key, runs in groups.items():
        seconds = statistics.mean(run["seconds"] for run in runs)
        rows.append([*key, *(_spread([run[c] for run in runs]) for c in columns), f"{seconds:.0f}"])
    protocol = results[0]["protocol"]
    backbones = ", ".join(dict.fromkeys(result["settings"]["backbone"] for result in results))
    title = f"mIoU on {protocol['split']}, {protocol['view']}, {protocol['mode']}; {backbones}"
    show_table(["method", "setup", *columns.values(), "seconds"], rows, title)


def _spread(values: list[float]) -> str:
    if len(values) == 1 or None in values:
        return percent(values[0])
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"


def _key(result: Result) -> tuple[str, str, int]:
    return result["method"], result["setup"], result["seed"]


def _splits(data: Data, holdout: bool) -> tuple[Split, Split]:
    train = open_split(data, "train")
    if not holdout:
        return train, open_split(data, "val")
    kept, held = hold_out(train.samples, HOLD_OUT)
    return replace(train, samples=tuple(kept)), replace(train, samples=tuple(held))


def _check_steps(setup: str, scenario: Scenario, train: Split) -> None:
    for step, labelled in enumerate(scenario.steps):
        if not scenario.trains_on(step, train.samples):
            names = ", ".join(train.classes[index] for index in labelled)
            later = " and no later class" if scenario.disjoint else ""
            raise ForesegError(
                f"The setup {setup} does not fit {train.source}: no image has {names}{later}."
            )


def _entrants(
    labels: Sequence[str], preset: str, layout: str, shared: Mapping[str, Any]
) -> list[Entrant]:
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise ForesegError(f"The method {twice[0]!r} is listed twice.")
    entrants = []
    known: dict[str, object] = {}
    for label in labels:
        name, *assignments = label.split(":")
        method = look_up("method", name, METHODS)
        known |= method.schema.model_fields
        own = {key: value for key, value in shared.items() if key in method.schema.model_fields}
        settings = resolve(
            method.schema, method.defaults(preset, layout), own | parse_assignments(assignments)
        )
        entrants.append(Entrant(label, method, settings))
    for name in shared:
        look_up("setting", name, known)
    return entrants

"""Expands a study's methods, setups, class orders and seeds into runs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from foreseg.configuration import look_up, parse_assignments, resolve
from foreseg.data import Split
from foreseg.data.scenario import VOC_ORDERS, Scenario, class_order, split_names
from foreseg.engine.run_folder import WEIGHTS_DIGEST, RunFolder
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.methods.base import Method
from foreseg.methods.registry import BUILT_IN, METHODS, find_method
from foreseg.model.carried_settings import warn_retired
from foreseg.model.step_trainer import StepData, StepTrainer
from foreseg.runtime.cache import digest
from foreseg.runtime.hardware import Hardware
from foreseg.settings import Settings
from foreseg.studies.protocol import StudyProtocol
from foreseg.studies.results import RunId

DEFAULT_ORDER = "default"


@dataclass(frozen=True)
class MethodSpec:
    """A method with its settings, under the label that it was given, such as "prelearn:beta=1"."""

    label: str
    method: type[Method]
    preset: str
    settings: Settings

    @property
    def recorded_settings(self) -> dict[str, Any]:
        """The values that must match in all runs that are averaged under this label."""
        values = self.settings.decisive(first_step=True) | self.settings.decisive(first_step=False)
        source = {"source": self.method.source} if self.method.source else {}
        return {name: value for name, value in values.items() if name != "seed"} | source

    @property
    def first_step_spec(self) -> "MethodSpec":
        """The method whose first-step checkpoint this one reuses."""
        # A user's subclass may have changed the first step, so it must set first_step_as itself.
        method = self.method
        if method.name in BUILT_IN or "first_step_as" in vars(method):
            method = METHODS.get(method.first_step_as or "", method)
        preset = method.defaults(self.preset, "")
        lacking = {name: preset[name] for name in self.settings.retired() & preset.keys()}
        settings = resolve(method.schema, lacking | self.settings.without_memory().model_dump(), {})
        return replace(self, method=method, settings=settings)


@dataclass(frozen=True)
class PlannedRun:
    """One method, with one seed, through one setup in one order."""

    spec: MethodSpec
    setup: str
    order: str
    scenario: Scenario
    protocol: StudyProtocol

    def __str__(self) -> str:
        order = "" if self.order == DEFAULT_ORDER else f", order {self.order}"
        return f"{self.spec.label} on {self.setup}{order}, seed {self.spec.settings.seed}"

    @property
    def id(self) -> RunId:
        seed = self.spec.settings.seed
        return RunId(method=self.spec.label, setup=self.setup, order=self.order, seed=seed)

    @property
    def trained_scenario(self) -> Scenario:
        """The steps that the method takes, which for `joint` are one."""
        if self.spec.method.continual:
            return self.scenario
        return Scenario((sum(self.scenario.steps, ()),))

    def trainer(self, step: int, spec: MethodSpec | None = None, **more: Any) -> StepTrainer:
        own, view = spec or self.spec, self.protocol.trains_on(self.trained_scenario, step)
        return StepTrainer(
            own.method, own.preset, own.settings, view, self.trained_scenario.steps[step], **more
        )

    @property
    def shared_trainer(self) -> StepTrainer:
        """The trainer of its first step, which other runs may share."""
        return self.trainer(0, self.spec.first_step_spec)

    @cached_property
    def folders(self) -> list[Path]:
        """The folder of each step, relative to the study's."""
        order = "" if self.order == DEFAULT_ORDER else f"-{self.order}"
        label = re.sub(r"[^\w.=-]+", "_", self.spec.label)
        own = Path(label, f"{self.setup}{order}-seed{self.spec.settings.seed}")
        later = (own / f"step{step:02}" for step in range(1, len(self.trained_scenario.steps)))
        return [first_step_folder(self.shared_trainer), *later]


def first_step_folder(first_step: StepTrainer) -> Path:
    """The folder of a first step, named by its recipe."""
    recipe = {name: value for name, value in first_step.recipe.items() if name != WEIGHTS_DIGEST}
    return Path("first-steps", f"{first_step.method.name}-{digest(recipe)[:10]}")


def preview_steps(scenario: Scenario, protocol: StudyProtocol, hardware: Hardware) -> list[Step]:
    """The steps of `scenario` as a method will see them, for checks and estimates."""
    steps: list[Step] = []
    for number, labelled in enumerate(scenario.steps):
        known = steps[-1].names if steps else ()
        data = StepData(protocol.trains_on(scenario, number), labelled, known)
        if not data.samples:
            later = " and no later class" if scenario.disjoint else ""
            raise ForesegError(
                f"The setup does not fit {protocol.train.source}: no image has "
                f"{', '.join(data.names)}{later}."
            )
        steps.append(data.step(hardware, RunFolder(Path()), map(len, scenario.steps[:number])))
    return steps


def plan_runs(
    specs: Sequence[MethodSpec],
    setups: Sequence[str],
    orders: Mapping[str, Sequence[int]],
    seeds: int,
    protocol: StudyProtocol,
) -> list[PlannedRun]:
    """Seed by seed, so that a study that is cut short still has a whole table."""
    runs = []
    for offset, order, spec, setup in product(range(seeds), orders, specs, setups):
        seeded = spec.settings.model_copy(update={"seed": spec.settings.seed + offset})
        scenario = Scenario.of(setup, orders[order], disjoint=protocol.disjoint)
        runs.append(PlannedRun(replace(spec, settings=seeded), setup, order, scenario, protocol))
    return runs


def find_method_specs(
    methods: Sequence[str | type[Method]], preset: str, layout: str, shared: Mapping[str, Any]
) -> list[MethodSpec]:
    """Each `shared` setting goes to the methods that know it, and one of them must."""
    specs: dict[str, MethodSpec] = {}
    known: dict[str, object] = {}
    for given in methods:
        name, *assignments = given.split(":") if isinstance(given, str) else [given]
        method, variant = find_method(name), list(map(str, assignments))
        if (label := ":".join([method.name, *variant])) in specs:
            raise ForesegError(f"The method {label!r} is listed twice.")
        known |= method.schema.model_fields
        own = {key: value for key, value in shared.items() if key in method.schema.model_fields}
        explicit = own | parse_assignments(variant)
        warn_retired(explicit.keys(), method)
        settings = resolve(method.schema, method.defaults(preset, layout), explicit)
        specs[label] = MethodSpec(label, method, preset, settings)
    unknown = shared.keys() - known.keys()
    for spec in specs.values():
        warn_retired(unknown, spec.method)
    retired = set().union(*(spec.method.schema.retired() for spec in specs.values()))
    for name in sorted(unknown - retired):
        look_up("setting", name, known | dict.fromkeys(["method", "setup", "order", "seeds"]))
    return list(specs.values())


def find_orders(given: str | Sequence[Any] | None, split: Split) -> dict[str, list[int]]:
    """Class orders by label. Each item of `given` lists either names of orders or classes."""
    natural = class_order(None, split)
    published = VOC_ORDERS if split.layout == "voc" and len(natural) == 20 else {}

    def named(name: str) -> list[int] | None:
        if shuffled := re.fullmatch(r"shuffled(\d+)", name):
            return np.random.default_rng(int(shuffled[1])).permutation(natural).tolist()
        if name.lower() in published:
            return class_order(published[name.lower()], split)
        return natural if name == DEFAULT_ORDER else None

    items = [given] if isinstance(given, str) else given or [DEFAULT_ORDER]
    lists = [split_names(str(item) if isinstance(item, int) else item) for item in items]
    if not all(lists):
        raise ForesegError("An order is empty. List its classes, or give a name such as default.")
    if all(len(parts) == 1 and not named(parts[0]) for parts in lists):  # one order, class by class
        lists = [[parts[0] for parts in lists]]
    orders: dict[str, list[int]] = {}
    for parts in lists:
        if all(map(named, parts)):
            orders |= {name.lower(): order for name in parts if (order := named(name))}
        else:
            order = class_order(parts, split)
            orders[f"order-{digest(order)[:6]}"] = order
    return {DEFAULT_ORDER if c == natural else label: c for label, c in orders.items()}

"""From the user's words to the runs of a study."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from foreseg.cache import digest
from foreseg.configuration import look_up, parse_assignments, resolve
from foreseg.data import Split
from foreseg.errors import ForesegError
from foreseg.hardware import Hardware
from foreseg.lesson import Lesson
from foreseg.methods import BUILT_IN, METHODS, Method, find_method
from foreseg.run_folder import RunFolder
from foreseg.scenario import VOC_ORDERS, Scenario, class_order, listed, relabel
from foreseg.settings import Settings
from foreseg.step import Step
from foreseg.studies.protocol import Protocol

DEFAULT_ORDER = "default"


@dataclass(frozen=True)
class Entrant:
    """A method with its settings, under the label that it was given, such as "prelearn:beta=1"."""

    label: str
    method: type[Method]
    preset: str
    settings: Settings

    @property
    def meaning(self) -> dict[str, Any]:
        """All that must be the same in two runs that are averaged under its label."""
        values = self.settings.decisive(first_step=True) | self.settings.decisive(first_step=False)
        source = {"source": self.method.source} if self.method.source else {}
        return {name: value for name, value in values.items() if name != "seed"} | source

    @property
    def twin(self) -> "Entrant":
        """The plainest entrant whose first step trains the same network."""
        # A user's subclass may have changed the first step, so it has to speak for itself.
        method = self.method
        if method.name in BUILT_IN or "first_step_as" in vars(method):
            method = METHODS.get(method.first_step_as or "", method)
        settings = resolve(method.schema, self.settings.model_dump() | {"memory": 0}, {})
        return replace(self, method=method, settings=settings)


@dataclass(frozen=True)
class Run:
    """One entrant, with one seed, through one setup in one order."""

    entrant: Entrant
    setup: str
    order: str
    scenario: Scenario
    protocol: Protocol

    def __str__(self) -> str:
        order = "" if self.order == DEFAULT_ORDER else f", order {self.order}"
        return f"{self.entrant.label} on {self.setup}{order}, seed {self.entrant.settings.seed}"

    @property
    def folder(self) -> Path:
        """Of its later steps, within the study's."""
        order = "" if self.order == DEFAULT_ORDER else f"-{self.order}"
        label = re.sub(r"[^\w.=-]+", "_", self.entrant.label)
        return Path(label, f"{self.setup}{order}-seed{self.entrant.settings.seed}")

    @property
    def taught(self) -> Scenario:
        """The steps that the method takes, which for `joint` are one."""
        if self.entrant.method.continual:
            return self.scenario
        return Scenario((sum(self.scenario.steps, ()),))

    def lesson(self, step: int, entrant: Entrant | None = None, **more: Any) -> Lesson:
        own, view = entrant or self.entrant, self.protocol.trains_on(self.taught, step)
        return Lesson(own.method, own.preset, own.settings, view, self.taught.steps[step], **more)

    @cached_property
    def first_folder(self) -> Path:
        """Where its twin's first step is filed, for all the runs that share it."""
        return filed(self.lesson(0, self.entrant.twin))

    def folders(self) -> list[Path]:
        """Of each step that it trains, within the study's."""
        later = (self.folder / f"step{step:02}" for step in range(1, len(self.taught.steps)))
        return [self.first_folder, *later]


def filed(first_step: Lesson) -> Path:
    return Path("first-steps", f"{first_step.method.name}-{digest(first_step.recipe)[:10]}")


def outline(scenario: Scenario, protocol: Protocol, hardware: Hardware) -> list[Step]:
    """The steps of `scenario` as a method would see them, for what can be known before training."""
    steps: list[Step] = []
    names = protocol.train.classes[:1]
    for number, labelled in enumerate(scenario.steps):
        ids = {index: len(names) + place for place, index in enumerate(labelled)}
        old, names = len(names), (*names, *(protocol.train.classes[index] for index in labelled))
        step = Step(
            samples=relabel(protocol.trains_on(scenario, number), ids),
            memory=(),
            labelled=tuple(ids.values()),
            old_classes=old if number else 0,
            names=names,
            hardware=hardware,
            run=RunFolder(Path()),
            layout=protocol.train.layout,
            earlier_classes=tuple(map(len, scenario.steps[:number])),
        )
        if not step.samples:
            later = " and no later class" if scenario.disjoint else ""
            raise ForesegError(
                f"The setup does not fit {protocol.train.source}: no image has "
                f"{', '.join(names[old:])}{later}."
            )
        steps.append(step)
    return steps


def plan_runs(
    entrants: Sequence[Entrant],
    setups: Sequence[str],
    orders: Mapping[str, Sequence[int]],
    seeds: int,
    protocol: Protocol,
) -> list[Run]:
    """Seed by seed, so that a study that is cut short still has a whole table."""
    runs = []
    for offset, order, entrant, setup in product(range(seeds), orders, entrants, setups):
        seeded = entrant.settings.model_copy(update={"seed": entrant.settings.seed + offset})
        scenario = Scenario.of(setup, orders[order], disjoint=protocol.disjoint)
        runs.append(Run(replace(entrant, settings=seeded), setup, order, scenario, protocol))
    return runs


def find_entrants(
    methods: Sequence[str | type[Method]], preset: str, layout: str, shared: Mapping[str, Any]
) -> list[Entrant]:
    """Each `shared` setting goes to the methods that know it, and one of them must."""
    entrants: dict[str, Entrant] = {}
    known: dict[str, object] = {}
    for given in methods:
        name, *assignments = given.split(":") if isinstance(given, str) else [given]
        method, variant = find_method(name), list(map(str, assignments))
        if (label := ":".join([method.name, *variant])) in entrants:
            raise ForesegError(f"The method {label!r} is listed twice.")
        known |= method.schema.model_fields
        own = {key: value for key, value in shared.items() if key in method.schema.model_fields}
        explicit = own | parse_assignments(variant)
        settings = resolve(method.schema, method.defaults(preset, layout), explicit)
        entrants[label] = Entrant(label, method, preset, settings)
    for name in shared:
        look_up("setting", name, known | dict.fromkeys(["method", "setup", "order", "seeds"]))
    return list(entrants.values())


def find_orders(given: str | Sequence[Any] | None, split: Split) -> dict[str, list[int]]:
    """By label: the data's own order, published or shuffled ones by name, or lists of classes."""
    natural = class_order(None, split)
    letters = VOC_ORDERS if split.layout == "voc" and len(natural) == 20 else {}

    def is_named(part: str) -> bool:
        return part.lower() in letters or bool(re.fullmatch(r"default|shuffled\d+", part))

    several = [given] if isinstance(given, str) else given or []
    lists = [listed(str(part) if isinstance(part, int) else part) for part in several]
    if not all(lists):
        raise ForesegError("An order is empty. List its classes, or give a name such as default.")
    if all(len(parts) == 1 and not is_named(parts[0]) for parts in lists):  # the classes of one
        lists = [[parts[0] for parts in lists] or [DEFAULT_ORDER]]
    orders = {}
    for parts in lists:
        if not all(map(is_named, parts)):
            classes = class_order(parts, split)
            orders[f"order-{digest(classes)[:6]}"] = classes
        for name in parts if all(map(is_named, parts)) else ():
            if name.startswith("shuffled"):
                rng = np.random.default_rng(int(name.removeprefix("shuffled")))
                orders[name] = rng.permutation(natural).tolist()
            else:
                orders[name.lower()] = class_order(letters.get(name.lower()), split)
    return {DEFAULT_ORDER if c == natural else label: c for label, c in orders.items()}

"""Trains one step and saves the model, for `train`, `add`, `prepare` and `benchmark`."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from foreseg.configuration import resolve
from foreseg.data import Split, class_key
from foreseg.data.findings import counted
from foreseg.data.names import find_name, is_freed, loose_key
from foreseg.data.scenario import class_ids, relabel, samples_digest
from foreseg.engine import exemplars
from foreseg.engine.loop import seed_torch
from foreseg.engine.run_folder import Recipe, RunFolder, copy_curves, running, weights_entry
from foreseg.engine.step import Step
from foreseg.errors import ForesegError, NothingToLearnError
from foreseg.methods.base import Method, Tensors
from foreseg.model.description import EDIT, ModelDescription, StepRecord
from foreseg.model.folder import Model, link_or_copy, write_description, write_model
from foreseg.model.image_list import listed
from foreseg.model.output_folder import is_done, is_taken, named, rejected_folder
from foreseg.model.sharing import write_unchanged
from foreseg.networks.base import Network
from foreseg.runtime import distributed
from foreseg.runtime.cache import digest
from foreseg.runtime.console import log
from foreseg.runtime.files import writing
from foreseg.runtime.hardware import Hardware
from foreseg.settings import Scope, Settings

UNKNOWN_IMAGES = 1000
"""The training set size that is assumed for an imported model."""
Write = Callable[[Path], Any]
"""Writes a model into a new folder."""
Inspect = Callable[[Model], ModelDescription]
"""Judges a new model, and returns its description with what was found."""


class StepData:
    """The `labelled` classes of `split`, renumbered for a model that has the `known` classes."""

    def __init__(self, split: Split, labelled: Sequence[int], known: Sequence[str]) -> None:
        self.layout, self.known = split.layout, known
        self.names = [split.classes[index] for index in labelled]
        ids, self.classes = class_ids(split, known), list(known or split.classes[:1])
        new = [index for index in labelled if index not in ids]
        ids |= {index: class_id for class_id, index in enumerate(new, len(self.classes))}
        self.added = [split.classes[index] for index in new]
        self.classes += self.added
        self.ids = {index: ids[index] for index in labelled}
        self.samples = relabel(split, self.ids)

    def step(self, hardware: Hardware, run: RunFolder, earlier_classes: Iterable[int]) -> Step:
        return Step(
            samples=self.samples,
            memory=(),
            labelled=tuple(self.ids.values()),
            old_classes=len(self.known),
            names=tuple(self.classes),
            hardware=hardware,
            run=run,
            layout=self.layout,
            earlier_classes=tuple(earlier_classes),
        )


@dataclass
class StepTrainer:
    """Trains a `parent` model, or a new one, on the `labelled` classes of `split`."""

    method: type[Method]
    preset: str
    settings: Settings
    split: Split
    labelled: Sequence[int]
    parent: Model | None = None
    carved_from: Mapping[str, str] = field(default_factory=dict)
    shared_first_step: Model | None = None
    """A trained first step whose network is reused instead of training the same one again."""
    evaluate: Callable[[Network], dict[str, float]] | None = None
    """Computes the scores to record after each epoch."""
    saved_settings: Settings | None = None
    """The settings that the next step continues with, if they are not this one's."""
    remarks: Recipe = field(default_factory=dict)
    """Further entries for the recipe."""
    preparing: bool = False
    """Whether the step learns from unlabelled images, as `Step.preparing` tells the method."""

    def __post_init__(self) -> None:
        known = self.parent.classes if self.parent else []
        self.lineage = self.parent.description.lineage if self.parent else []
        self.data = data = StepData(self.split, self.labelled, known)
        self.names, self.classes, self.samples = data.names, data.classes, data.samples
        self.former_names = self.parent.description.former_names if self.parent else {}
        self.conversion = self.split.conversion
        """The one that the new model keeps."""
        if self.parent:
            self.conversion = self.parent.conversion.after(self.conversion)
        self.class_table: list[int] = []
        self.carved: dict[int, int] = {}
        for new, old in self.carved_from.items():
            new_id = max(1, len(known)) + find_name(new, data.added, "class to carve out")
            self.carved[new_id] = 1 + find_name(old, known[1:], "old class")
        shown = set().union(*(sample.present for sample in self.samples))
        self.taught = sorted(shown)
        """The classes of which the step has examples."""
        self.negatives = [c for c in data.ids.values() if c < len(known) and c not in shown]
        """The old classes that the step labels and no image shows."""
        if freed := [self.classes[c] for c in shown if is_freed(self.classes[c])]:
            raise ForesegError(f"{freed[0]!r} stands for a removed class. Give it another name.")
        if not (self.preparing or shown or self.negatives):
            wanted = ", ".join(self.names) or "any class"
            raise ForesegError(f"No training image of {self.split.source} has a pixel of {wanted}.")

    @cached_property
    def recipe(self) -> Recipe:
        """Identifies the step. Its digest names study folders, so the order of keys matters."""
        return {
            "method": self.method.name,
            "classes": self.names,
            "carved": {self.classes[new]: self.classes[old] for new, old in self.carved.items()},
            "data": f"{len(self.samples)} images, {samples_digest(self.samples)}",
            "parent": self.parent and digest(self.lineage[-1].recipe),
            **self.settings.decisive(first_step=self.parent is None),
            **self.remarks,
            **({"source": self.method.source} if self.method.source else {}),
            **({"scored": "epoch"} if self.evaluate else {}),
            **({"revision": self.method.revision} if self.method.revision > 1 else {}),
            **({} if self.parent else weights_entry(self.settings.weights)),
        }

    def run(
        self, out: Path, device: str | None, overwrite: bool = False, inspect: Inspect | None = None
    ) -> Path:
        """Train the model and write it to `out`. An interrupted run is resumed.

        If the method has nothing to learn, `out` becomes the parent model: see `changed_nothing`.
        Any other model is shown to `inspect`. If that rejects it, it goes beside `out` instead.
        Returns the folder that holds it.
        """
        hardware, target = Hardware.choose(device, self.settings.precision), out.resolve()
        source = self.parent.folder if self.parent else None
        defaults = self.method.schema.field_defaults()
        done = partial(is_done, target, self.recipe, source, overwrite, defaults)
        if distributed.on_rank_zero(done):
            log.info(f"{out} is already trained, from the same data and settings.")
            if inspect and self._is_new_step(model := Model(out, device)):
                inspect(model)
            return out
        self.method.check(self.settings, self.step(hardware, RunFolder(target)))
        with running(target, self.recipe, overwrite=overwrite, defaults=defaults) as run:
            aside = distributed.on_rank_zero(partial(rejected_folder, named(out), self.recipe))
            write: Write
            if inspect and aside.exists() and not overwrite:
                log.info(f"{aside} is already trained, from the same data and settings.")
                write = partial(shutil.copytree, aside, copy_function=_link)
            else:
                write = self._learn(hardware, run)
            if inspect:
                draft = _drafted(write, run)
                write = draft.rename
                if self._is_new_step(model := Model(draft, device)):
                    description = inspect(model)
                    distributed.on_rank_zero(partial(write_description, draft, description))
                    out = aside if description.rejected else out
            distributed.on_rank_zero(partial(_publish, write, run, out.resolve()))
        return out

    def changed_nothing(self, result: Model) -> bool:
        """Whether the `result` of `run` is the parent model again. If so, the user is told."""
        if unchanged := not self._is_new_step(result):
            log.warning(
                f"Nothing would change: the model has already learned all that {self.split.source} "
                f"shows. {result.folder} is the same model, with no new step."
            )
        return unchanged

    def _is_new_step(self, result: Model) -> bool:
        return len(result.description.lineage) > len(self.lineage)

    def _learn(self, hardware: Hardware, run: RunFolder) -> Write:
        task = "Preparing" if self.preparing else f"Learning {', '.join(self.names)}"
        for index, class_id in self.data.ids.items():
            if class_key(given := self.split.classes[index]) != class_key(self.classes[class_id]):
                log.info(f"The data's {given!r} is the model's {self.classes[class_id]!r}.")
        log.info(
            f"{task} from {counted(len(self.samples), 'image')}: method "
            f"{self.method.name}, preset {self.preset}, backbone {self.settings.backbone}, "
            f"on {hardware.device}."
        )
        gpus = [hardware.device] if hardware.is_gpu else []
        with torch.random.fork_rng(gpus), hardware.in_use(self.settings.images_per_iteration):
            try:
                return self._train(hardware, run)
            except NothingToLearnError:
                if not self.parent:
                    raise
                return partial(write_unchanged, model=self.parent, recipe=self.recipe)

    def _train(self, hardware: Hardware, run: RunFolder) -> Write:
        method, state = self.begin(hardware, run)
        images = [*(self.parent.read_image_list() if self.parent else ()), listed(self.samples)]
        if shared := self.shared_first_step:
            run.started -= shared.description.lineage[0].seconds
            distributed.on_rank_zero(lambda: copy_curves(shared.folder, run.path))
            network = shared.read_network().to(hardware.device)
            parts = method.adopt(network, shared.read("state"))
        else:
            parts = method.learn(state)
        if self.preparing:  # unlabelled images do not become exemplars
            parts.pop("memory", None)
            if self.parent and method.step.memory:
                parts["memory"] = self.parent.read("memory")
        if self.class_table:
            method.network.remap(self.class_table)
        parts["weights"] = method.network.state_dict()
        description, parent = self._describe(method), self.parent or shared
        return partial(
            write_model, description=description, parts=parts, images=images, parent=parent
        )

    def begin(self, hardware: Hardware, run: RunFolder) -> tuple[Method, Tensors]:
        """The method with its network before training, and its state from the previous step."""
        parent, settings = self.parent, self.settings
        stored: Tensors = {}
        if parent and settings.stored_images:
            if parent.settings.stored_images:
                stored = parent.read("memory")
            else:
                log.warning(f"{parent.folder} has no exemplars, so replay starts in the next step.")
        step = replace(self.step(hardware, run), memory=exemplars.as_samples(stored))
        seed_torch(settings.seed, step.old_classes)
        if parent:
            network = parent.read_network()
            if network.class_table is not None:
                step = self._suspend_edits(network, step)
        else:
            weights = "random" if self.shared_first_step else settings.weights
            network = self.method.first_network(settings, step.classes, weights)
        inherits = parent and parent.description.method == self.method.name
        state = parent.read("state") if parent and inherits else {}
        return self.method(network.to(hardware.device), settings, step), state

    def step(self, hardware: Hardware, run: RunFolder) -> Step:
        """The step, without its exemplars."""
        earlier_classes = (len(record.added) for record in self.lineage if record.added)
        outputs = self.former_names if self.method.edit is Method.edit else {}  # they still exist
        sizes = (r.images or UNKNOWN_IMAGES for r in self.lineage if r.method != EDIT)
        return replace(
            self.data.step(hardware, run, earlier_classes),
            names=tuple(outputs.get(index, name) for index, name in enumerate(self.classes)),
            earlier_images=max(sizes, default=0),
            carved=self.carved,
            evaluate=self.evaluate,
            preparing=self.preparing,
            from_clusters=self.remarks.get("labels") == "clusters",
            same_settings=self._has_parent_settings(),
        )

    def _suspend_edits(self, network: Network, step: Step) -> Step:
        """Take the table of merged and removed classes off `network`, until it has been trained.

        A method then trains and distils every output as if there had been no edit, and so keeps it.
        The labels of a merged class cover each of its outputs. A class that is added again takes
        over its former output, with which a new one could not compete.
        """
        ids, network.class_table = network.class_ids(step.classes).tolist(), None
        added = {loose_key(name): c for c, name in enumerate(self.data.added, step.old_classes)}
        for output, name in self.former_names.items():
            if ids[output] < output:  # or it has been taken over already
                ids[output] = added.get(loose_key(name), ids[output])
        self.class_table = ids
        merged = [output for output, c in enumerate(ids) if c != output and c in step.labelled]
        return replace(step, labelled=(*step.labelled, *merged))

    def _has_parent_settings(self) -> bool:
        if not self.parent or self.parent.description.method != self.method.name:
            return False
        theirs = resolve(self.method.schema, self.parent.description.settings, {})
        before, now = (each.decisive(first_step=False) for each in (theirs, self.settings))
        return all(before[name] == now[name] for name in now.keys() - theirs.names_in(Scope.ONCE))

    def _describe(self, method: Method) -> ModelDescription:
        step = method.step
        record = StepRecord(
            method=self.method.name,
            added=self.data.added,
            images=len(self.samples),
            seconds=round(step.run.seconds, 1),
            device=step.hardware.device.type,
            ranks=distributed.world_size(),
            synchronised_norm=step.hardware.is_gpu or distributed.world_size() == 1,
            recipe=dict(self.recipe),
        )
        return ModelDescription(
            classes=self.classes,
            network=method.network.kind,
            method=self.method.name,
            preset=self.preset,
            settings=(self.saved_settings or self.settings).model_dump(mode="json"),
            lineage=[*self.lineage, record],
            conversion=self.conversion,
            former_names=self.former_names,
        )


def _drafted(write: Write, run: RunFolder) -> Path:
    """Write the model inside the run's folder, where nobody takes it for a finished one."""
    draft = run.path / ".model.draft"

    def write_draft() -> None:
        with writing(draft):
            shutil.rmtree(draft, ignore_errors=True)
            write(draft)

    distributed.on_rank_zero(write_draft)
    return draft


def _publish(write: Write, run: RunFolder, out: Path) -> None:
    is_taken(out, overwrite=True)  # the user may have put files there meanwhile
    run.publish(write, out)


def _link(source: str, target: str) -> None:
    link_or_copy(Path(source), Path(target))

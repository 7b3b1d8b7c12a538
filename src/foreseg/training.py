"""`train` and `add`: the one path by which every model comes to be."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from foreseg import memory, ranks
from foreseg.cache import digest
from foreseg.configuration import explicit_values, look_up, preset_values, resolve, resolve_later
from foreseg.console import say
from foreseg.data import Data, class_key, open_split
from foreseg.data.sample import BACKGROUND, Split
from foreseg.errors import ForesegError
from foreseg.hardware import Hardware
from foreseg.loop import seed_torch
from foreseg.methods import METHODS, Method
from foreseg.model import DESCRIPTION, Description, StepRecord, read_network, read_part, write_model
from foreseg.network import DeepLab
from foreseg.run_folder import Recipe, differences, discard, locked, running, unfinished
from foreseg.scenario import Names, class_ids, find_classes, listed, relabel
from foreseg.settings import Settings
from foreseg.step import Step


def train(
    data: Data,
    out: str | Path,
    *,
    classes: Names | None = None,
    config: str | Path | None = None,
    device: str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Path:
    """Train a first model on the `train` split of `data`, and return its folder.

    Labelled classes outside `classes` count as background. `settings` are `method`, `preset` and
    any setting of the method; they win over the `config` file, which wins over the preset.
    """
    explicit = explicit_values(config, settings)
    method = look_up("method", explicit.pop("method", "prelearn"), METHODS)
    preset = explicit.pop("preset", "small" if Hardware.choose(device).is_gpu else "cpu")
    split = open_split(data, "train", names=listed(classes) if classes else None)
    resolved = resolve(method.schema, preset_values(preset, split.layout), explicit)
    labelled = range(1, len(split.classes)) if classes is None else _labelled(classes, split)
    return Lesson(method, preset, resolved, split, labelled).teach(Path(out), device, overwrite)


def add(
    model: str | Path,
    data: Data,
    out: str | Path,
    *,
    classes: Names | None = None,
    config: str | Path | None = None,
    device: str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Path:
    """Teach `model` the `classes` labelled in `data`, and return the new model's folder.

    Classes are matched by name: new ones get the next ids, and known ones get more examples.
    The model's own method and settings hold unless `settings` or `config` say otherwise.
    """
    explicit = explicit_values(config, settings)
    parent = Description.read(Path(model))
    method = look_up("method", explicit.pop("method", parent.method), METHODS)
    if not method.continual:
        raise ForesegError(f"{method.name} cannot add classes. Choose another: --method baseline.")
    preset = explicit.pop("preset", None)
    split = open_split(data, "train", names=listed(classes) if classes else None)
    own = resolve(method.schema, preset_values(parent.preset, split.layout) | parent.settings, {})
    changes = {} if preset is None else preset_values(preset, split.layout)
    resolved = resolve_later(own, changes, explicit)
    labelled = sorted(_present(split)) if classes is None else _labelled(classes, split)
    lesson = Lesson(method, preset or parent.preset, resolved, split, labelled, Path(model))
    return lesson.teach(Path(out), device, overwrite)


@dataclass
class Lesson:
    """A step to be taught: the `labelled` classes of `split`, to a `parent` model or a new one."""

    method: type[Method]
    preset: str
    settings: Settings
    split: Split
    labelled: Sequence[int]
    parent: Path | None = None

    def __post_init__(self) -> None:
        self.before = Description.read(self.parent) if self.parent else None
        self.names = [self.split.classes[index] for index in self.labelled]
        known = self.before.classes if self.before else [self.split.classes[BACKGROUND]]
        keys = set(map(class_key, known))
        self.added = [name for name in self.names if class_key(name) not in keys]
        self.classes = [*known, *self.added]
        ids = class_ids(self.split, self.classes)
        self.ids = {index: ids[index] for index in self.labelled}
        self.samples = relabel(self.split, self.ids)
        if not any(sample.present for sample in self.samples):
            wanted = ", ".join(self.names) or "any class"
            raise ForesegError(f"No training image of {self.split.source} has a pixel of {wanted}.")

    @property
    def recipe(self) -> Recipe:
        contents = digest(*((s.image_digest, s.mask_digest) for s in self.samples))
        return {
            "method": self.method.name,
            "classes": self.names,
            "data": f"{len(self.samples)} images, {contents}",
            "parent": self.before and digest(self.before.lineage[-1].recipe),
            **self.settings.decisive(first_step=self.before is None),
        }

    def teach(self, out: Path, device: str | None, overwrite: bool = False) -> Path:
        """Train and write the model, or finish doing so if an earlier run was cut short."""
        hardware = Hardware.choose(device, self.settings.precision)
        self._check_batch_size(hardware)
        target = out.resolve()
        if ranks.on_leader(lambda: self._is_done(target, overwrite)):
            say(f"{out} is already trained, from the same data and settings.")
            return out
        say(
            f"Learning {', '.join(self.names)} from {len(self.samples)} images: method "
            f"{self.method.name}, preset {self.preset}, backbone {self.settings.backbone}, "
            f"on {hardware.device}."
        )
        gpus = [hardware.device] if hardware.is_gpu else []
        with running(target, self.recipe, overwrite=overwrite) as run, torch.random.fork_rng(gpus):
            stored = (
                self.parent
                and self.settings.memory
                and self.before
                and self.before.settings["memory"]
            )
            step = Step(
                samples=self.samples,
                memory=memory.as_samples(
                    read_part(self.parent, "memory") if self.parent and stored else {}
                ),
                labelled=tuple(self.ids.values()),
                old_classes=len(self.before.classes) if self.before else 0,
                classes=len(self.classes),
                hardware=hardware,
                run=run,
            )
            parts = self._learn(step)
            description = self._describe(step)
            ranks.on_leader(
                lambda: run.publish(lambda to: write_model(to, description, parts), target)
            )
        return out

    def _learn(self, step: Step) -> dict[str, dict[str, torch.Tensor]]:
        seed_torch(self.settings.seed, step.old_classes)
        if self.parent and self.before:
            network, state = read_network(self.parent, self.before), read_part(self.parent, "state")
        else:
            network, state = DeepLab(self.settings, step.classes, load_weights=True), {}
        method = self.method(network.to(step.hardware.device), self.settings, step)
        method.learn(state)
        parts = {"weights": method.network.state_dict(), "state": method.state()}
        if self.settings.memory:
            parts["memory"] = memory.renew(method.network, step, self.settings)
        return parts

    def _describe(self, step: Step) -> Description:
        record = StepRecord(
            method=self.method.name,
            added=self.added,
            images=len(self.samples),
            seconds=round(step.run.seconds, 1),
            device=step.hardware.device.type,
            ranks=ranks.count(),
            synchronised_norm=step.hardware.is_gpu or ranks.count() == 1,
            recipe=dict(self.recipe),
        )
        return Description(
            classes=self.classes,
            method=self.method.name,
            preset=self.preset,
            settings=self.settings.model_dump(mode="json"),
            lineage=[*(self.before.lineage if self.before else []), record],
        )

    def _check_batch_size(self, hardware: Hardware) -> None:
        size, count = self.settings.batch_size, ranks.count()
        if size % count:
            raise ForesegError(f"A batch of {size} cannot be shared evenly by {count} processes.")
        together = size if hardware.is_gpu else size // count
        if together == 1 and not (self.before and self.settings.freeze_norm):
            raise ForesegError(
                f"BatchNorm cannot learn from one image at a time. Raise batch_size to {2 * size}."
            )

    def _is_done(self, out: Path, overwrite: bool) -> bool:
        """Whether `out` already is this lesson's model. Refuses an `out` that holds anything else."""
        if self.parent and self.parent.resolve().is_relative_to(out):
            raise ForesegError(
                f"{self.parent} is the input, which never changes. Choose another --out."
            )
        if not out.exists() or (out.is_dir() and not any(out.iterdir())):
            return False
        if not (out / DESCRIPTION).is_file():
            raise ForesegError(f"{out} exists and is not a model. Choose another --out.")
        if overwrite:
            return False
        if changes := differences(Description.read(out).lineage[-1].recipe, self.recipe):
            raise ForesegError(
                f"{out} already holds a different model: {changes}. "
                "Choose another --out, or replace it with --overwrite."
            )
        return True


def _present(split: Split) -> set[int]:
    return set().union(*(sample.present for sample in split.samples))


def _labelled(classes: Names, split: Split) -> list[int]:
    indices, present = find_classes(classes, split), _present(split)
    if absent := [split.classes[index] for index in indices if index not in present]:
        raise ForesegError(
            f"No training image of {split.source} has a pixel of {', '.join(absent)}."
        )
    return indices

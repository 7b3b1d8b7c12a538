"""`train` and `add`."""

from pathlib import Path
from typing import Any

from foreseg.configuration import explicit_values, look_up, preset_values, resolve, resolve_later
from foreseg.data import Data, Split, open_split
from foreseg.errors import ForesegError
from foreseg.hardware import Hardware
from foreseg.lesson import Lesson
from foreseg.methods import METHODS, Method
from foreseg.model import Model
from foreseg.scenario import Names, find_classes, listed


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
    resolved = resolve(
        method.schema, method.defaults(preset_values(preset, split.layout)), explicit
    )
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
    parent = Model(model, device)
    before = parent.description
    method = look_up("method", explicit.pop("method", before.method), METHODS)
    _check_follows(method, parent)
    preset = explicit.pop("preset", before.preset)
    split = open_split(data, "train", names=listed(classes) if classes else None)
    defaults = method.defaults(preset_values(preset, split.layout))
    own = resolve(method.schema, defaults | parent.settings.shared_with(method.schema), {})
    resolved = resolve_later(own, {} if preset == before.preset else defaults, explicit)
    labelled = sorted(_present(split)) if classes is None else _labelled(classes, split)
    lesson = Lesson(method, preset, resolved, split, labelled, parent)
    return lesson.teach(Path(out), device, overwrite)


def _check_follows(method: type[Method], parent: Model) -> None:
    network_type = parent.description.method_type.network_type
    able = [m.name for m in METHODS.values() if m.continual and m.network_type is network_type]
    if method.name not in able:
        raise ForesegError(
            f"{method.name} cannot add classes to {parent.folder}. "
            f"Choose a --method from: {', '.join(able)}."
        )


def _present(split: Split) -> set[int]:
    return set().union(*(sample.present for sample in split.samples))


def _labelled(classes: Names, split: Split) -> list[int]:
    indices, present = find_classes(classes, split), _present(split)
    if absent := [split.classes[index] for index in indices if index not in present]:
        raise ForesegError(
            f"No training image of {split.source} has a pixel of {', '.join(absent)}."
        )
    return indices

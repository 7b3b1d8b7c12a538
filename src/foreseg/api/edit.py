"""`edit`: changes what a model has learned, without its other data."""

import os
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from foreseg.api.check import SHEETS
from foreseg.data import BACKGROUND, IGNORE, Sample, Split
from foreseg.data.findings import counted
from foreseg.data.scenario import Names, samples_digest
from foreseg.data.unlabelled import open_all_images
from foreseg.engine.run_folder import Recipe, RunFolder, running
from foreseg.engine.step import Step
from foreseg.errors import ForesegError, NothingToLearnError
from foreseg.methods.base import Method, Tensors
from foreseg.methods.registry import METHODS
from foreseg.model.class_edit import ClassEdit
from foreseg.model.description import EDIT, ScoreRecord, StepRecord
from foreseg.model.folder import Model, opened, write_model
from foreseg.model.output_folder import is_done
from foreseg.model.sharing import write_unchanged
from foreseg.runtime import distributed
from foreseg.runtime.cache import digest
from foreseg.runtime.console import log


def edit(
    model: str | Path | Model,
    out: str | Path,
    *,
    rename: Mapping[str, str] | None = None,
    merge: Mapping[str, Names] | None = None,
    remove: Names | None = None,
    forget: str | Path | Split | Sequence[str | Path | Split] | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Rename, merge or remove a model's classes, or make it forget images.

    Other classes keep their ids, and a freed id is never used again. All changes apply at once, so
    old names are those of `model`.

    Args:
        model: A model folder, a Hub name or a loaded model. It is not changed.
        out: The model folder to write.
        rename: The new name of each class to rename.
        merge: The classes to merge under each name, such as `{"vehicle": ["car", "bus"]}`. If the
            name is a class, that is merged too. The result has the lowest of their ids.
        remove: The classes whose pixels become background.
        forget: Images to take out of a `closed-form` model: an image file, a folder or a data set
            with all its splits, or a list of these. They need no labels.
        device: "cpu", "cuda" or "cuda:N". A loaded model keeps its own.
        overwrite: Replace a model at `out`.

    Returns:
        The new model's folder.

    Raises:
        ForesegError: If a class is unknown, changes conflict, or the method cannot forget.
    """
    if not (rename or merge or remove or forget):
        raise ForesegError("Say what to change: --rename, --merge, --remove or --forget.")
    parent = opened(model, device)
    change = ClassEdit(parent.classes, rename or {}, merge or {}, remove or ())
    method = METHODS.get(parent.description.method, Method)
    if forget and method.edit is Method.edit:
        raise ForesegError(
            f"A {parent.description.method} model cannot forget images: what it learned from one "
            "cannot be taken out of its weights. Only closed-form can. Train again without them."
        )
    sources = [forget] if isinstance(forget, str | os.PathLike | Split) else forget or ()
    by_digest = {
        s.image_digest: s for source in sources for s in open_all_images(source, parent.conversion)
    }
    samples = tuple(by_digest[key] for key in sorted(by_digest))
    recipe = {
        "method": EDIT,
        "classes": change.classes,
        "ids": change.table,
        "forget": f"{len(samples)} images, {samples_digest(samples)}" if samples else None,
        "parent": digest(parent.description.lineage[-1].recipe),
    }
    target = Path(out).resolve()
    if distributed.on_rank_zero(lambda: is_done(target, recipe, parent.folder, overwrite)):
        log.info(f"{out} already holds the result of this edit.")
        return Path(out)
    with running(target, recipe, overwrite=overwrite) as run:
        try:
            write, changes = _apply(parent, method, change, samples, recipe, run)
        except NothingToLearnError:
            write, changes = partial(write_unchanged, model=parent, recipe=recipe), []
        distributed.on_rank_zero(lambda: run.publish(write, target))
    if changes:
        log.info(f"Wrote the model {out}: {'; '.join(changes)}.")
    else:
        log.warning(f"Nothing would change, so {out} is the same model, with no new step.")
    return Path(out)


def _apply(
    parent: Model,
    method: type[Method],
    change: ClassEdit,
    samples: tuple[Sample, ...],
    recipe: Recipe,
    run: RunFolder,
) -> tuple[partial[None], list[str]]:
    """The function that writes the edited model into a folder, and what changed, in words."""
    before, hardware = parent.description, parent.hardware
    network, state = parent.read_network().to(hardware.device), parent.read("state")
    forgotten: set[str] = set()
    if change.freed or samples:
        step = Step(
            samples=samples,
            memory=(),
            labelled=(),
            old_classes=len(change.classes),
            names=tuple(change.classes),
            hardware=hardware,
            run=run,
        )
        with hardware.in_use():
            state, forgotten = method(network, parent.settings, step).edit(state, change.table)
    changes = list(change.changes)
    if forgotten:
        shutil.rmtree(SHEETS.folder, ignore_errors=True)  # `check` may have drawn them
        changes.append(f"forgot {counted(len(forgotten), 'image')}")
    elif samples:
        log.warning(f"The model knows none of the {counted(len(samples), 'image')} to forget.")
    if change.classes == before.classes and not forgotten:
        raise NothingToLearnError
    parts = {"weights": network.state_dict(), "state": state}
    if before.stored_images or parent.settings.stored_images:
        parts["memory"] = _relabelled(parent.read("memory"), change.table)
    record = StepRecord(
        method=EDIT,
        added=[],
        images=0,
        seconds=round(run.seconds, 1),
        device=hardware.device.type,
        ranks=distributed.world_size(),
        synchronised_norm=True,
        recipe=dict(recipe),
        scores=None if change.freed or forgotten else _renamed(before.scores, change),
        changes=changes,
    )
    update = {
        "classes": change.classes,
        "former_names": before.former_names | change.freed,
        "lineage": [*before.lineage, record],
    }
    images = [
        listed and [image for image in listed if image.digest not in forgotten]
        for listed in parent.read_image_list()
    ]
    description = before.model_copy(update=update)
    write = partial(
        write_model, description=description, parts=parts, images=[*images, []], parent=parent
    )
    return write, changes


def _relabelled(exemplars: Tensors, table: Sequence[int]) -> Tensors:
    ids, result = torch.tensor([*table, IGNORE]), dict(exemplars)  # -1 takes the last entry
    for name, tensor in exemplars.items():
        if name.endswith(".mask"):
            result[name] = ids[tensor.long()].to(tensor.dtype)
        elif name.endswith(".classes"):
            present = ids[tensor.long()].unique()
            result[name] = present[present != BACKGROUND]
    return result


def _renamed(scores: ScoreRecord | None, change: ClassEdit) -> ScoreRecord | None:
    if scores is None:
        return None
    names = dict(zip(change.before, change.classes, strict=True))
    return scores.model_copy(update={"iou": {names[old]: iou for old, iou in scores.iou.items()}})

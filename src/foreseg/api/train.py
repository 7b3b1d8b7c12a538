"""`train`: the first step."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from foreseg.configuration import explicit_values, resolve
from foreseg.data import Data, Split, open_train_and_val
from foreseg.data.scenario import (
    Names,
    labelled_classes,
    present_classes,
    split_names,
    with_classes,
)
from foreseg.methods.registry import find_method
from foreseg.model.carried_settings import check_known
from foreseg.model.folder import Model
from foreseg.model.scoring import WHOLE, score
from foreseg.model.step_trainer import StepTrainer
from foreseg.model.trials import sample_for_review
from foreseg.runtime.console import log
from foreseg.runtime.hardware import Hardware


def train(
    data: Data,
    out: str | Path,
    *,
    classes: Names | None = None,
    config: str | Path | None = None,
    device: str | None = None,
    overwrite: bool = False,
    **settings: object,
) -> Path:
    """Train a first model, and print its scores on about 100 images of the `val` split.

    Args:
        data: A labelled data set, whose `train` split is used.
        out: The model folder to write. An interrupted run with the same arguments is resumed.
        classes: The classes to learn; other labelled ones count as background. By default, all.
        config: A YAML file of settings, which override the preset's.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        overwrite: Replace a model or an unfinished run at `out`.
        **settings: `method`, `preset` and any setting of the method. They override `config`.
            `method` is a name, a subclass of `Method`, or the `.py` file that defines one.

    Returns:
        The model's folder.
    """
    explicit = explicit_values(config, settings)
    method = find_method(explicit.pop("method", "closed-form"))
    preset = explicit.pop("preset", "small" if Hardware.choose(device).is_gpu else "cpu")
    check_known(explicit, method)
    split, val = open_train_and_val(data, names=split_names(classes) or None)
    resolved = resolve(method.schema, method.defaults(preset, split.layout), explicit)
    labelled = range(1, len(split.classes)) if classes is None else labelled_classes(classes, split)
    if absent := [split.classes[index] for index in sorted(set(labelled) - present_classes(split))]:
        log.warning(f"These classes keep their ids, but no image shows them: {', '.join(absent)}.")
    trainer = StepTrainer(method, preset, resolved, split, labelled)
    folder = trainer.run(Path(out), device, overwrite)
    log.info(f"Wrote the model {folder}.")
    _show_scores(Model(folder, device), split, val, labelled)
    return folder


def _show_scores(model: Model, train: Split, val: Split, learned: Collection[int]) -> None:
    """Nothing is shown if no image of a `learned` class is left that did not train the model."""
    trained = {sample.image_digest for sample in train.samples}
    samples = sample_for_review([s for s in val.samples if s.image_digest not in trained])
    if with_classes(learned, samples):
        scores = score(model, replace(val, samples=samples), f"{WHOLE} of the val split")
        scores.show()

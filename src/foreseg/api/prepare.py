"""`prepare`: readies a trained model for future classes, from unlabelled images."""

from pathlib import Path
from typing import Any

import numpy as np

from foreseg.configuration import explicit_values, resolve, resolve_later
from foreseg.data import Split
from foreseg.data.findings import counted
from foreseg.data.unlabelled import open_unlabelled
from foreseg.errors import ForesegError
from foreseg.methods.base import Method
from foreseg.methods.closed_form import ClosedForm
from foreseg.methods.prelearn import Prelearn
from foreseg.methods.prelearn_stats import PrelearnStats
from foreseg.methods.registry import find_method
from foreseg.model.carried_settings import check_known, later_settings
from foreseg.model.description import ModelDescription
from foreseg.model.folder import Model, opened
from foreseg.model.gate import check_accepted, check_json, check_limit, conclude, marked, unchanged
from foreseg.model.paired import predict_both
from foreseg.model.step_trainer import StepTrainer
from foreseg.model.trials import sample_for_review
from foreseg.model.verdict import ModelPath, Verdict
from foreseg.runtime import distributed
from foreseg.runtime.console import log, track
from foreseg.runtime.outputs import Outputs
from foreseg.settings import Scope

_PREPARING: tuple[type[Method], ...] = PrelearnStats, Prelearn, ClosedForm
"""The methods that learn from unlabelled images. A model of any other gets the first that fits."""


def prepare(
    model: str | Path | Model,
    images: str | Path | Split,
    out: str | Path,
    *,
    max_change: float = 3,
    allow_rejected: bool = False,
    json: str | Path | None = None,
    config: str | Path | None = None,
    device: str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> ModelPath:
    """Prepare a trained model for future classes, from unlabelled images.

    It ends by comparing the predictions of the two models on about 100 of the images.

    Args:
        model: A model folder, a Hub name or a loaded model. It is not changed.
        images: Images like those that the model is used on. Any labels are ignored.
        out: The folder for the new model.
        max_change: Reject the model if a larger percentage of pixels changes class.
        allow_rejected: Build on `model` even if a gate rejected it.
        json: Also write the verdict to this file, whether or not the model passes.
        config: A YAML file of settings.
        device: Such as "cpu" or "cuda:0". By default a GPU, if there is one.
        overwrite: Whether to replace a different model in `out`, and the file `json`.
        **settings: As for `add`, for this step only. Later steps continue with its `method`.

    Returns:
        The new model's folder, as a path that also has the `verdict`.

    Raises:
        ForesegError: If the model cannot be prepared, or an image or a setting is invalid.
        GateError: The model was rejected. It is in `<out>.rejected`, and `out` is untouched.
    """
    check_limit("max_change", max_change)
    explicit, parent = explicit_values(config, settings), opened(model, device)
    check_accepted(parent, allow_rejected)
    outputs = Outputs(parent.folder, images, config, *explicit.values(), overwrite=overwrite)
    check_json(json, Path(out), outputs)
    method = _choose_method(parent, explicit.pop("method", None))
    preset = explicit.pop("preset", parent.description.preset)
    check_known(explicit, method)
    # First-step settings that the model's method lacks, such as auxiliary_classes, are fixed now.
    introduced = method.schema.names_in(Scope.FIRST) - type(parent.settings).model_fields.keys()
    fixed = {name: explicit.pop(name) for name in introduced & explicit.keys()}
    own = later_settings(parent, method, preset, "", {})
    saved = resolve(method.schema, own.model_dump(), fixed)
    resolved = resolve_later(saved, {}, explicit)
    split = open_unlabelled(images, parent.conversion)
    if parent.settings.stored_images and not resolved.stored_images:
        log.warning(f"{method.name} replays no images, so {out} will not keep the exemplars.")
    trainer = StepTrainer(
        method,
        preset,
        resolved,
        split,
        labelled=(),
        parent=parent,
        saved_settings=saved,
        remarks=saved.model_dump(mode="json", include=introduced),
        preparing=True,
    )
    verdicts: list[Verdict] = []

    def inspect(prepared: Model) -> ModelDescription:
        verdicts.append(_judge(parent, prepared, split, max_change))
        return marked(prepared.description, verdicts[0])

    folder = trainer.run(Path(out), device, overwrite, inspect)
    if trainer.changed_nothing(Model(folder, device)):
        verdicts.append(unchanged(max_change=max_change))
    elif verdicts[0].passed:
        log.info(f"Wrote the model {folder}. `add` continues with {method.name}.")
    return conclude(verdicts[0], folder, Path(out), outputs, json)


def _choose_method(model: Model, wanted: str | Path | type[Method] | None) -> type[Method]:
    description = model.description
    able = [method for method in _PREPARING if method.accepts(description.network_type)]
    if not able:
        raise ForesegError(
            f"{model.folder} has the network of {description.method}, which cannot learn from "
            "unlabelled images. Use `foreseg add` on it as it is."
        )
    if wanted is None:
        return next((method for method in able if method.name == description.method), able[0])
    if (method := find_method(wanted)) not in able:
        raise ForesegError(
            f"{method.name} cannot prepare {model.folder}. "
            f"Choose a --method from: {', '.join(method.name for method in able)}."
        )
    return method


def _judge(before: Model, after: Model, split: Split, max_change: float) -> Verdict:
    samples = sample_for_review(split.samples)
    pairs = track(
        predict_both(before, after, samples), "Comparing", len(samples) // distributed.world_size()
    )
    counts = [(int((old != new).sum()), old.size) for _, old, new in pairs]
    changed, pixels = np.sum([pair for mine in distributed.gather(counts) for pair in mine], axis=0)
    change = float(100 * changed / pixels)
    log.info(f"On {counted(len(samples), 'image')}, {change:.2f}% of the pixels changed class.")
    problem = f"{change:.2f}% of the pixels changed class, which is more than {max_change:g}%."
    return Verdict(
        passed=change <= max_change,
        problems=[problem] if change > max_change else [],
        limits={"max_change": max_change},
        images=len(samples),
        changed=change,
    )

"""`add`: an incremental step."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from foreseg.configuration import explicit_values
from foreseg.data import Data, Split, open_for_testing, open_train_and_val
from foreseg.data.findings import counted, some
from foreseg.data.names import is_freed, match_names
from foreseg.data.scenario import (
    Names,
    class_ids,
    find_classes,
    present_classes,
    split_names,
    with_classes,
)
from foreseg.data.unlabelled import find_label_like, open_unlabelled
from foreseg.data.used_files import used_files
from foreseg.discovery.folder import MAPS, discovered_images
from foreseg.discovery.naming import ClusterNames, open_clusters
from foreseg.errors import ForesegError
from foreseg.methods.base import Method
from foreseg.methods.registry import METHODS, find_method
from foreseg.model.carried_settings import check_known, later_settings
from foreseg.model.description import ModelDescription
from foreseg.model.folder import Model, opened
from foreseg.model.gate import check_accepted, check_json, check_limit, conclude, unchanged
from foreseg.model.review import Review
from foreseg.model.scoring import renaming_hint
from foreseg.model.step_trainer import StepTrainer
from foreseg.model.trials import Trials, sample_for_review
from foreseg.model.verdict import ModelPath
from foreseg.runtime.console import log
from foreseg.runtime.outputs import Outputs


def add(
    model: str | Path | Model,
    data: Data,
    out: str | Path,
    *,
    classes: Names | None = None,
    from_clusters: ClusterNames | None = None,
    carved: Mapping[str, str] | None = None,
    test: Data | None = None,
    max_drop: float | None = None,
    min_iou: float | None = None,
    allow_rejected: bool = False,
    json: str | Path | None = None,
    config: str | Path | None = None,
    device: str | None = None,
    overwrite: bool = False,
    **settings: object,
) -> ModelPath:
    """Add classes to a model, without its old training data.

    It ends by comparing the old and the new model, in a table and in `<out>-review.html`. If the
    step would change nothing, `out` becomes the same model as `model`, and there is no review.

    Args:
        model: A model folder, a Hub name or a loaded model. It is not changed.
        data: Images in which the new classes are labelled. Classes are matched by name: new ones
            get the next ids, and known ones get more examples.
        out: The model folder to write.
        classes: The classes to learn. By default, all that `data` labels. For an old class that no
            image shows, the images are hard negatives. `data` may then be plain images.
        from_clusters: Each class's clusters, such as `{"sheep": [3, 17]}`, to use as the labels.
            `data` is then the folder that `discover` wrote.
        carved: For each new class that is cut out of an old one on purpose, that old class.
        test: Labelled data to compare the models on: its `val` split, or else its `test` split, or
            else all of it. By default, images of `data` that were held out or are left out in turn.
        max_drop: Reject the model if an old class loses more points of IoU, or a whole object.
        min_iou: Reject the model if a new class has a lower IoU, or no estimate of it.
        allow_rejected: Build on `model` even if a gate rejected it.
        json: Also write the verdict to this file, whether or not the model passes.
        config: A YAML file of settings.
        device: "cpu", "cuda" or "cuda:N". By default a loaded model's, or a GPU if there is one.
        overwrite: Replace a model or an unfinished run at `out`, and the file `json`.
        **settings: As for `train`. They override `config`, which overrides the model's own.

    Returns:
        The new model's folder, as a path that also has the `verdict`.

    Raises:
        GateError: The model was rejected. It is in `<out>.rejected`, and `out` is untouched.
    """
    check_limit("max_drop", max_drop)
    check_limit("min_iou", min_iou)
    explicit, parent = explicit_values(config, settings), opened(model, device)
    check_accepted(parent, allow_rejected)
    inputs = parent.folder, data, test, config, *explicit.values()  # a setting may name a file
    learned_from = used_files(data) if from_clusters is None else discovered_images(data)
    outputs = Outputs(*inputs, referred=chain(learned_from, used_files(test)), overwrite=overwrite)
    check_json(json, Path(out), outputs)
    device = device or str(parent.hardware.device)
    method = find_method(explicit.pop("method")) if "method" in explicit else _own_method(parent)
    _check_compatible(method, parent)
    preset, names = explicit.pop("preset", parent.description.preset), split_names(classes) or None
    check_known(explicit, method)
    if from_clusters is None:
        split, val = _open_labelled(data, names, parent)
        split, val = _keep_known_in_train(split, val, parent)
    else:
        split, val = _open_discovered(data, from_clusters, classes, parent)
    resolved = later_settings(parent, method, preset, split.layout, explicit)
    labelled = _choose_classes(classes, split, val, parent)
    remarks = {} if from_clusters is None else {"labels": "clusters"}
    trainer = StepTrainer(
        method, preset, resolved, split, labelled, parent, carved or {}, remarks=remarks
    )
    tested = None
    if test is not None:
        test_names = names if from_clusters is None else trainer.names
        tested = open_for_testing(test, names=test_names, conversion=trainer.conversion)
    elif max_drop is None and min_iou is None:
        val = replace(val, samples=sample_for_review(val.samples))
    reviews: list[Review] = []

    def inspect(trained: Model) -> ModelDescription:
        clusters = from_clusters is not None
        trials = Trials(
            parent, trained, split, val, tested, trainer.taught, model_labelled=clusters
        )
        reviews.append(Review(trials, trainer.carved, trainer.negatives, max_drop, min_iou))
        return reviews[0].described()

    with parent.caching_network():
        folder = trainer.run(Path(out), device, overwrite, inspect)
    if trainer.changed_nothing(Model(folder, device)):
        verdict = unchanged(max_drop=max_drop, min_iou=min_iou)
    else:
        verdict = reviews[0].report(folder)
    return conclude(verdict, folder, Path(out), outputs, json)


def _open_labelled(data: Data, names: Sequence[str] | None, parent: Model) -> list[Split]:
    """The train and val splits. They list each old class among `names`, even if `data` does not."""
    path = Path(data) if isinstance(data, str | os.PathLike) else None
    if path and (path / MAPS).is_file():
        raise ForesegError(
            f"{data} holds clusters, not labels. Name some, as in --from-clusters sheep=3,17."
        )
    known = {i: parent.classes[c] for i, c in match_names(names or (), parent.classes).items()}
    try:
        splits = open_train_and_val(
            data, names=names, conversion=parent.conversion, may_be_empty=True
        )
    except ForesegError as error:
        if not path or not path.exists():
            raise
        try:
            label_like = find_label_like(path)
            plain = None if label_like else open_unlabelled(path, parent.conversion)
        except ForesegError as other:  # it has no images, or damaged ones
            raise (other if known else error) from None
        if plain and known:
            splits = [plain, plain]
        elif plain:
            lacking = f"The model has no class {some(map(repr, names))}. " if names else ""
            raise ForesegError(f"{error}\n{lacking}{_negatives_hint(parent)}") from error
        elif known:
            refusal = f"Nor are these unlabelled hard negatives: {label_like} may hold labels."
            raise ForesegError(f"{error}\n{refusal}") from error
        else:
            raise
    listed = match_names(names or (), splits[0].classes)
    unlisted = [name for index, name in known.items() if index not in listed]
    return [replace(split, classes=(*split.classes, *unlisted)) for split in splits]


def _keep_known_in_train(train: Split, val: Split, parent: Model) -> tuple[Split, Split]:
    """Hold out no image that the model has learned from: its mask may be a correction."""
    if not val.is_hold_out:
        return train, val
    images = [image for step in parent.read_image_list() for image in step or ()]
    known = {image.digest for image in images} | {Path(image.name).stem for image in images}
    moved = {
        s.name for s in val.samples if not known.isdisjoint((s.image_digest, Path(s.name).stem))
    }
    if not (moved := moved - {sample.name for sample in train.samples}):
        return train, val
    log.info(f"Not held out, since the model has learned from them: {some(sorted(moved))}.")
    samples = [*train.samples, *(sample for sample in val.samples if sample.name in moved)]
    train = replace(train, samples=tuple(sorted(samples, key=lambda sample: sample.name)))
    rest = tuple(sample for sample in val.samples if sample.name not in moved)
    return train, replace(val, samples=rest or val.samples)


def _choose_classes(classes: Names | None, split: Split, val: Split, parent: Model) -> list[int]:
    """The classes of `split` that the step labels. Only an old one may be in none of the images."""
    present, old = present_classes(split), class_ids(split, parent.classes)
    lacking = f"No training image of {split.source} has a pixel of"
    if classes is None:
        if not present:
            raise ForesegError(f"{lacking} any class. {_negatives_hint(parent)}")
        return sorted(present)
    try:
        labelled = find_classes(classes, split)
    except ForesegError as error:
        if present:
            raise
        raise ForesegError(f"{error} {_negatives_hint(parent)}") from error
    absent = [index for index in labelled if index not in present]
    if new := [split.classes[index] for index in absent if index not in old]:
        raise ForesegError(f"{lacking} {', '.join(new)}. {_negatives_hint(parent)}")
    if in_val := [split.classes[index] for index in absent if index in present_classes(val)]:
        raise ForesegError(f"{lacking} {', '.join(in_val)}: only the val images do.")
    shown = replace(split, classes=tuple(split.classes[index] for index in sorted(present)))
    if hint := renaming_hint(parent, shown, [old[index] for index in absent]):
        raise ForesegError(hint)  # they would be learned as negatives of their own class
    if absent:
        names = " or ".join(parent.classes[old[index]] for index in absent)
        others = some(split.classes[index] for index in sorted(present - set(labelled)))
        log.warning(
            f"{lacking} {names}, so these are hard negatives: the model learns that nothing in "
            f"{counted(len(split.samples), 'image')} is {names}"
            + (f", not even what is labelled as {others}." if others else ".")
        )
    return labelled


def _negatives_hint(model: Model) -> str:
    names = some((name for name in model.classes[1:] if not is_freed(name)), 30)
    return (
        "To use the images as hard negatives, give as --classes those of the model's classes that "
        f"they do not show: {names}."
    )


def _open_discovered(
    data: Data, naming: ClusterNames, classes: Names | None, parent: Model
) -> tuple[Split, Split]:
    """The images that show a named cluster, to train on, and all of them, for the review."""
    if not isinstance(data, str | os.PathLike):
        raise ForesegError("With from_clusters, data is the folder that `discover` wrote.")
    if classes is not None:
        raise ForesegError("--from-clusters names the classes, so leave --classes out.")
    split = open_clusters(Path(data), naming, parent)
    return replace(split, samples=with_classes(range(1, len(split.classes)), split.samples)), split


def _own_method(model: Model) -> type[Method]:
    if (name := model.description.method) not in METHODS:
        raise ForesegError(
            f"{model.folder} was trained by {name!r}, which is not one of foreseg's methods. "
            "Give its file as --method FILE.py, or choose another --method."
        )
    return METHODS[name]


def _check_compatible(method: type[Method], parent: Model) -> None:
    if not method.accepts(network_type := parent.description.network_type):
        able = [m.name for m in METHODS.values() if m.accepts(network_type)]
        raise ForesegError(
            f"{method.name} cannot add classes to {parent.folder}. "
            f"Choose a --method from: {', '.join(able)}."
        )

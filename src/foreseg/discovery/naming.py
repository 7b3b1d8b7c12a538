"""Clusters that the user has named, as training data whose masks are pseudo-labels."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from foreseg.data import BACKGROUND, IGNORE, Mask, Sample, Split, class_key
from foreseg.data.converting import converted_split
from foreseg.data.findings import counted, some
from foreseg.data.names import distinct, is_foreground
from foreseg.data.readers.folder import declared_in
from foreseg.data.unlabelled import open_image_sample
from foreseg.discovery.folder import (
    LISTING,
    MAX_CLUSTERS,
    PAGE,
    RERUN,
    ClusterMap,
    Discovery,
    as_mask,
    step_digest,
)
from foreseg.errors import ForesegError
from foreseg.model.folder import Model
from foreseg.runtime.cache import digest
from foreseg.runtime.console import log, track
from foreseg.runtime.threads import map_ahead

ClusterNames = Mapping[str, int | str | Iterable[int]] | str | Sequence[str]
"""Each class's clusters: `{"sheep": [3, 17]}`, or as on the command line, "sheep=3,17"."""


def open_clusters(folder: Path, naming: ClusterNames, model: Model) -> Split:
    """All images of the discovery in `folder`, labelled with the named clusters, for `model`."""
    class_of = _class_of_each(naming)
    discovery = Discovery.read(folder)
    if unknown := sorted(class_of.keys() - {cluster.id for cluster in discovery.clusters}):
        raise ForesegError(
            f"{folder} has no cluster {some(unknown, 10)}. Its clusters are 1 to "
            f"{len(discovery.clusters)}, as {folder / PAGE} shows."
        )
    _check_model(discovery, folder, model)
    classes = (model.classes[BACKGROUND], *dict.fromkeys(class_of.values()))
    table = np.zeros(MAX_CLUSTERS + 1, np.uint8)
    table[list(class_of)] = [classes.index(name) for name in class_of.values()]
    maps, root = discovery.read_maps(folder), folder / discovery.images
    opened = map_ahead(lambda image: _sample(root / image.name, image, table), maps)
    samples = list(track(opened, "Checking", len(maps)))
    if stale := [image.name for image, sample in zip(maps, samples, strict=True) if not sample]:
        _raise_stale(stale, root, folder)
    split = Split(classes, tuple(filter(None, samples)), "clusters", str(folder))
    return converted_split(replace(split, declared=declared_in(root)), model.conversion)


def _class_of_each(naming: ClusterNames) -> dict[int, str]:
    """The class name of each cluster id."""
    if isinstance(naming, Mapping):
        pairs = [(str(name), ids) for name, ids in naming.items()]
    else:
        texts = [naming] if isinstance(naming, str) else naming
        pairs = [_parse(str(text)) for text in texts]
    spellings = {class_key(name): name for name in distinct(name for name, _ in pairs)}
    class_of: dict[int, str] = {}
    for given, ids in pairs:
        name = spellings[class_key(given)]
        if not name or not is_foreground(name):
            raise ForesegError(f"{given!r} cannot be a class's name. Choose another.")
        for cluster in _cluster_ids(name, ids):
            if class_of.setdefault(cluster, name) != name:
                raise ForesegError(
                    f"Cluster {cluster} is given to both {class_of[cluster]} and {name}. "
                    "A cluster can be of one class only."
                )
    if not class_of:
        raise ForesegError("from_clusters names no class. Give it as {'sheep': [3, 17]}.")
    return class_of


def _parse(text: str) -> tuple[str, int | str | Iterable[int]]:
    name, equals, ids = text.rpartition("=")
    if not equals or re.search(r"=\s*\d+[\s,;]", name):
        raise ForesegError(
            f"Write --from-clusters as in sheep=3,17, once for each class, not as {text!r}."
        )
    return name, ids


def _cluster_ids(name: str, ids: int | str | Iterable[int]) -> list[int]:
    text = (
        ",".join(map(str, ids)) if isinstance(ids, Iterable) and not isinstance(ids, str) else ids
    )
    parts = str(text).replace(",", " ").split()
    if not parts or not all(part.isdecimal() for part in parts):
        raise ForesegError(f"Give {name} its clusters by number, such as 3,17, not as {ids!r}.")
    return list(map(int, parts))


def _check_model(discovery: Discovery, folder: Path, model: Model) -> None:
    """Refuse a model with classes that were background to the model that found the clusters."""
    if discovery.model_mark in map(step_digest, model.description.lineage):
        return
    known = set(map(class_key, discovery.classes))
    if others := [name for name in model.classes[1:] if class_key(name) not in known]:
        raise ForesegError(
            f"{folder} was made by another model, {discovery.model}, which does not know "
            f"{some(others)}. Its clusters may lie on these classes of {model.source.name}. "
            "Run `foreseg discover` with this model."
        )
    log.warning(
        f"{folder} was made by another model, {discovery.model}, which has all of this "
        "one's classes."
    )


def _sample(path: Path, image: ClusterMap, table: np.ndarray) -> Sample | None:
    """`None` if the file is missing, or has changed since the clusters were found."""
    try:
        sample = open_image_sample(image.name, path)
    except ForesegError:
        return None
    if sample.image_digest != image.digest:
        return None
    cells = table[image.cells]

    def read_mask() -> Mask:
        blank = sample.read_mask()
        return np.where(blank == IGNORE, blank, as_mask(cells, blank.shape))

    return replace(
        sample,
        read_mask=read_mask,
        present=frozenset(np.unique(cells).tolist()) - {BACKGROUND},
        mask_digest=digest(cells.shape, cells.tobytes()),
    )


def _raise_stale(names: Sequence[str], root: Path, folder: Path) -> None:
    if missing := [name for name in names if not (root / name).is_file()]:
        raise ForesegError(
            f"{root} no longer has {counted(len(missing), 'image')} that the clusters were "
            f'found in: {some(missing)}. If the folder moved, set "images" in {folder / LISTING} '
            "to its new place. Otherwise run `foreseg discover` again."
        )
    raise ForesegError(
        f"{counted(len(names), 'image')} in {root} changed after the clusters were found: "
        f"{some(names)}. {RERUN}"
    )

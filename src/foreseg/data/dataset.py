"""Opening a data set: reading it, checking it and splitting it into train, val and test."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal, TypeAlias

from foreseg.data.classes import check_balance
from foreseg.data.config import CONFIG_FILE, DataConfig
from foreseg.data.conversion import Conversion, Declared
from foreseg.data.converting import choose_conversion, converted, converted_split
from foreseg.data.empty_masks import settle_empty_masks
from foreseg.data.findings import Findings, counted, some
from foreseg.data.holdout import hold_out
from foreseg.data.labelling import CheckedSample, Labeller
from foreseg.data.listing import Entry, Listing
from foreseg.data.mask_stats import open_stats_cache
from foreseg.data.names import loose_key
from foreseg.data.readers import list_folder
from foreseg.data.readers.folder import open_folder
from foreseg.data.readers.python import Pairs, list_pairs
from foreseg.data.sample import BACKGROUND, Sample, Split
from foreseg.errors import ForesegError
from foreseg.runtime.console import log

Data: TypeAlias = str | os.PathLike[str] | Split | Pairs
"""A folder, a YAML or annotation file, a `Split`, or any indexable set of (image, mask) pairs."""

SplitName: TypeAlias = Literal["train", "val", "test", "all"]

_TOO_FEW_TO_SPLIT = 10


@dataclass
class DatasetScan:
    """The result of reading a data set. Samples with a problem are left out."""

    source: str
    layout: str = "unknown"
    classes: tuple[str, ...] = ()
    checked: list[CheckedSample] = field(default_factory=list)
    splits: dict[str, tuple[Sample, ...]] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    has_val: bool = False
    conversion: Conversion = field(default_factory=Conversion)
    declared: Declared = field(default_factory=Declared)

    def pixels(self) -> Counter[int]:
        """Pixel counts by class index, `IGNORE` included."""
        total: Counter[int] = Counter()
        for item in self.checked:
            total.update(item.pixels)
        return total


def open_split(
    data: Data,
    split: SplitName,
    *,
    names: Sequence[str] | None = None,
    conversion: Conversion | None = None,
) -> Split:
    """One split of `data`, once all of it has passed every check.

    "all" is train and val together. `names` applies only to data without class names: a single
    name is the class of a binary mask, and several are the ids from 1 up. `conversion` is that of
    the model which is to read the images. By default it is found from the training images.
    """
    return _open(data, [split], names, conversion)[0]


def open_for_testing(
    data: Data, *, names: Sequence[str] | None = None, conversion: Conversion | None = None
) -> Split:
    """The images to score a model on: the val split, or else the test split, or else all."""
    return _open(data, ["scored"], names, conversion)[0]


def open_train_and_val(
    data: Data,
    *,
    names: Sequence[str] | None = None,
    conversion: Conversion | None = None,
    may_be_empty: bool = False,
) -> list[Split]:
    """The train and val splits, scanning `data` once. If `may_be_empty`, it needs no object."""
    return _open(data, ["train", "val"], names, conversion, may_be_empty)


def _open(
    data: Data,
    splits: Sequence[str],
    names: Sequence[str] | None,
    conversion: Conversion | None,
    may_be_empty: bool = False,
) -> list[Split]:
    if isinstance(data, Split):
        return [converted_split(data, conversion) if conversion else data] * len(splits)
    scan = scan_dataset(
        data, names, wanted=splits[0], conversion=conversion, may_be_empty=may_be_empty
    )
    for level, message in scan.findings.messages():
        _log_once(scan.source, level, message)
    scan.findings.raise_problems(scan.source)
    if splits[0] == "test" and not scan.splits["test"]:
        raise ForesegError(f"{scan.source} has no labelled test split. Choose val, train or all.")
    if not scan.splits[splits[0]]:
        raise ForesegError(
            f"{scan.source} has no train split: its val images are for evaluation only. Add the "
            "training images next to them."
        )
    return [
        Split(
            scan.classes,
            scan.splits[s],
            scan.layout,
            scan.source,
            s == "val" and not scan.has_val,
            scan.conversion,
            scan.declared,
        )
        for s in splits
    ]


@cache
def _log_once(source: str, level: int, message: str) -> None:
    """Cached, because a program may open the same data many times."""
    log.log(level, message)


def scan_dataset(
    data: str | os.PathLike[str] | Pairs,
    names: Sequence[str] | None,
    *,
    wanted: str = "train",
    conversion: Conversion | None = None,
    may_be_empty: bool = False,
) -> DatasetScan:
    """Read and check `data`, gathering its problems rather than raising them.

    The test split is read only if it is `wanted`, so that its problems do not stop training.
    """
    is_path = isinstance(data, str | os.PathLike)
    scan = DatasetScan(str(data) if is_path else f"The {type(data).__name__} given as data")
    findings = scan.findings
    with findings.collecting(), open_stats_cache(scan.source) as cache:
        if isinstance(data, str | os.PathLike):
            folder = open_folder(Path(data), findings, names or ())
            config, listing = folder.config, list_folder(folder)
        else:
            config, listing = DataConfig(), list_pairs(data)
        scan.layout = listing.layout
        if listing.exact_edges:
            config = config.model_copy(update={"exact_edges": True})
        labeller = Labeller(config, names or (), scan.source, cache, findings)
        split = _split_to_score(listing, config) if wanted == "scored" else wanted
        entries = listing.entries if split == "test" else _without_test_split(listing, findings)
        scan.classes, scan.checked = labeller.label(entries)
        _check_names_apply(names or (), scan.classes, findings)
        if is_path and not listing.exact_edges:
            scan.checked = settle_empty_masks(scan.checked, config, scan.source, findings)
        for item in scan.checked:
            for text, share in item.notes.items():
                findings.note_file(text, item.sample.name, share)
        if split in ("test", "all"):
            chosen = tuple(item.sample for item in scan.checked if split in ("all", item.split))
            scan.splits = {split: chosen}
        else:
            scan.splits = _make_splits(scan, listing, config.hold_out)
        _convert(scan, conversion or Conversion(), config)
        scan.splits[wanted] = scan.splits[split]
        # Ignored pixels with no class beside them are labels that were not read, such as boxes.
        is_empty = may_be_empty and scan.pixels().keys() == {BACKGROUND}
        if not findings.problems and not is_empty:
            check_balance(scan.pixels(), scan.classes, scan.source, findings)
    return scan


def _check_names_apply(names: Sequence[str], classes: Sequence[str], findings: Findings) -> None:
    if names and classes[1:] and not {*map(loose_key, names)} & {*map(loose_key, classes)}:
        findings.warnings.append(
            f"--classes does not name this data's classes, which it calls {some(classes[1:])}. "
            f"`rename` in {CONFIG_FILE} changes them."
        )


def _convert(scan: DatasetScan, model: Conversion, config: DataConfig) -> None:
    """Choose the conversion by the training images, or by the only split, and give it to all."""
    samples = next(filter(None, scan.splits.values()), ())
    images = (sample.stored for sample in samples)
    scan.declared = Declared(bands=config.bands, value_range=config.value_range)
    scan.conversion = conversion = choose_conversion(images, model, scan.declared, scan.findings)
    scan.checked = [replace(c, sample=converted(c.sample, conversion)) for c in scan.checked]
    for split, samples in scan.splits.items():
        scan.splits[split] = tuple(converted(sample, conversion) for sample in samples)


def _split_to_score(listing: Listing, config: DataConfig) -> str:
    declared = {entry.split for entry in listing.entries}
    if "val" in declared and (len(declared) > 1 or listing.fixed_splits):
        return "val"
    if "hold_out" in config.model_fields_set:
        return "val"
    return "test" if "test" in declared else "all"


def _without_test_split(listing: Listing, findings: Findings) -> list[Entry]:
    entries = [entry for entry in listing.entries if entry.split != "test"] or listing.entries
    if unused := len(listing.entries) - len(entries):
        findings.assumptions.append(f"The test split ({counted(unused, 'image')}) is not used.")
    return entries


def _make_splits(
    scan: DatasetScan, listing: Listing, share: float
) -> dict[str, tuple[Sample, ...]]:
    train = tuple(item.sample for item in scan.checked if item.split != "val")
    val = tuple(item.sample for item in scan.checked if item.split == "val")
    declared = {entry.split for entry in listing.entries}
    findings = scan.findings
    if declared in ({"val"}, {"test"}) and not listing.fixed_splits and share < 1:
        findings.assumptions.append(f"The only split, {min(declared)}, is treated as unsplit.")
        train, val = _hold_out_val(train + val, share, findings)
    elif "val" not in declared:
        train, val = _hold_out_val(train, share, findings)
    else:
        scan.has_val = True
        trained_on = {sample.image_digest for sample in train}
        if twice := [sample.name for sample in val if sample.image_digest in trained_on]:
            findings.warnings.append(
                f"val images that are also in train inflate the scores: {some(twice)}."
            )
    return {"train": train, "val": val}


def _hold_out_val(
    samples: tuple[Sample, ...], share: float, findings: Findings
) -> tuple[tuple[Sample, ...], tuple[Sample, ...]]:
    """Split into train and val. An image with a class that train would lack stays in train."""
    if share == 1 or not samples:
        return (), samples
    kept, held = hold_out(samples, share)
    train_classes = frozenset().union(*(sample.present for sample in kept))
    held = tuple(sample for sample in held if sample.present <= train_classes)
    if len(samples) <= _TOO_FEW_TO_SPLIT or not held:
        findings.assumptions.append("There is no val split, and no image can be held out.")
        return samples, samples
    findings.assumptions.append(
        f"There is no val split, so {len(held):,} of {len(samples):,} images are held out for "
        "evaluation, chosen by name and the same every time."
    )
    names = {sample.name for sample in held}
    return tuple(sample for sample in samples if sample.name not in names), held

"""The image and pixel counts of a data set, as `check` reports them."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foreseg.data.dataset import DatasetScan
from foreseg.data.findings import counted
from foreseg.data.sample import IGNORE

CLASS_COLUMNS = ("class", "images", "pixels", "share")


@dataclass(frozen=True)
class CheckResult:
    """What `check` found. The counts cover train and val, without files that have a problem."""

    layout: str
    """The format that was recognised, such as "voc" or "folders"."""
    images: int
    splits: dict[str, int]
    """The number of images in each split."""
    pixels: dict[str, int]
    """By class name, in id order."""
    class_images: dict[str, int]
    """The number of images that contain each class."""
    ignored_pixels: int
    conversion: dict[str, Any]
    """The bands and the range of values that a model would keep."""
    notes: list[str]
    """Assumptions and warnings."""
    files: dict[str, list[str]]
    """For each note about single files, and each reason to pass files over, those files."""
    problems: list[str]
    sheet: str
    """The path of the HTML page of overlays."""


def summarise(scan: DatasetScan, sheet: Path) -> CheckResult:
    pixels = scan.pixels()
    images = Counter(index for item in scan.checked for index in item.pixels)
    return CheckResult(
        layout=scan.layout,
        images=len(scan.checked),
        splits={split: len(samples) for split, samples in scan.splits.items()},
        pixels={name: pixels[index] for index, name in enumerate(scan.classes)},
        class_images={name: images[index] for index, name in enumerate(scan.classes)},
        ignored_pixels=pixels[IGNORE],
        conversion=scan.conversion.model_dump(mode="json", exclude_defaults=True),
        notes=[text for _, text in scan.findings.messages()],
        files={**scan.findings.file_notes, **scan.findings.passed_over},
        problems=list(dict.fromkeys(scan.findings.problems)),
        sheet=str(sheet),
    )


def headline(result: CheckResult) -> str:
    splits = ", ".join(f"{count:,} {split}" for split, count in result.splits.items())
    readable = " without a problem" if result.problems else ""
    return f"{result.layout} layout, {counted(result.images, 'image')}{readable} ({splits})"


def class_rows(result: CheckResult) -> list[tuple[str, str, str, str]]:
    """`CLASS_COLUMNS` for each class that has pixels, and for the ignored pixels."""
    total = sum(result.pixels.values()) + result.ignored_pixels
    rows = [(name, f"{result.class_images[name]:,}", n) for name, n in result.pixels.items()]
    rows.append(("(ignored)", "", result.ignored_pixels))
    return [(name, images, f"{n:,}", f"{n / total:.2%}") for name, images, n in rows if n]


def absent_classes(result: CheckResult) -> list[str]:
    return [name for name, count in result.pixels.items() if not count]

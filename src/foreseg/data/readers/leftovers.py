"""Accounting for the files that no reader used, and explaining a folder that none can read."""

import re
from collections.abc import Iterator
from pathlib import Path

from foreseg.data.config import CONFIG_FILE
from foreseg.data.disk import contains_any
from foreseg.data.findings import counted, some, summarised
from foreseg.data.images import is_image
from foreseg.data.listing import Listing
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.looks import mask_like
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped

_LABEL_LIKE = "Files that may hold labels, classes or settings are not used"
_LABEL_SUFFIXES = re.compile(
    r"\.(json|jsonl|ndjson|geojson|xml|csv|tsv|xlsx?|txt|lst|names|ya?ml|toml|np[yz]|mat|h5|hdf5|"
    r"pkl|parquet|shp|gpkg|kml|roi|nii|nrrd|mha|psd|xcf|zip|tar|tgz|gz|7z|rar)$",
    re.IGNORECASE,
)
_NOTICE = re.compile("read_?me|licen[cs]e|copying|citation|changelog", re.IGNORECASE)
_AS_MASKS = "Save a PNG mask for each image, in masks/ beside images/."
_ADVICE_BY_NAME = {
    r"^task-\d+-annotation-\d+-by-": "is a Label Studio brush mask, named by its task and not by "
    "its image. Export the project as JSON, and put that file beside the images.",
    r"\.(zip|tar|tgz|tar\.gz|7z|rar)$": "is an archive. Unpack it first.",
    r"\.(nii(\.gz)?|nrrd|mha)$": "is a volume. Save each slice and its mask as a PNG file.",
    r"\.(geojson|shp|gpkg)$": f"holds outlines on a map. {_AS_MASKS} `gdal_rasterize` draws them.",
    r"\.(mat|npz|h5|hdf5)$": f"holds arrays. {_AS_MASKS} One .npy file each will do too.",
    r"\.npy$": "is an array, which is read only as a mask. Save the images as PNG or TIFF.",
}
_ADVICE_BY_CONTENT = {
    b"shape_attributes": "is from the VGG Image Annotator (VIA). Export the annotations as COCO.",
    **dict.fromkeys(
        (b"EncodedPixels", b",rle"),
        f"holds run lengths, whose order the file does not state. {_AS_MASKS}",
    ),
    b'"classTitle"': "is from Supervisely. Export the project as COCO or as masks.",
    b'"dm_format_version"': 'is from Datumaro. Export it as COCO or as "CVAT for images".',
    b'"annotation_id"': "is Label Studio's JSON-MIN or CSV. Export the project as JSON.",
    b"<track ": 'is in "CVAT for video". Export it as "CVAT for images".',
    b"<bndbox>": "holds boxes, not outlines. Export the labels as masks or as COCO.",
}


def account_for_files(folder: Folder, listing: Listing) -> None:
    """Record why each file that `listing` does not use is passed over."""
    used = {file for entry in listing.entries for file in entry.files}
    reasons = {file: folder.accounted.get(file) for file in folder.files if file not in used}
    rest = [file for file, reason in reasons.items() if reason is None]
    if folder.annotation_file:
        reasons |= dict.fromkeys(rest, f"Files outside {folder.annotation_file.name} are left out")
    else:
        suspects = set() if listing.exact_edges else _label_like(folder, rest)
        for file in rest:
            other = "Images without labels" if is_image(file) else "Other files"
            reasons[file] = _LABEL_LIKE if file in suspects else f"{other} are left out"
    for reason, files in grouped(reasons, reasons.__getitem__).items():
        if reason:
            folder.findings.passed_over[reason] += map(folder.relative, files)
    if not (folder.config.masks or folder.config.layout):
        folder.findings.alarming.add(_LABEL_LIKE)


def _label_like(folder: Folder, files: list[Path]) -> set[Path]:
    documents = {f for f in files if _LABEL_SUFFIXES.search(f.name) and not _NOTICE.match(f.name)}
    return documents | mask_like(filter(is_image, files), folder.looks_like_mask)


def no_labels(folder: Folder) -> ForesegError:
    """What is in a folder that no reader can read, and what to do about it."""
    config, files = folder.config, [f for f in folder.files if folder.accounted.get(f) != ""]
    suspects = sorted(_label_like(folder, files))
    if not config.masks and (pattern := _masks_of_objects(folder, suspects)):
        return folder.ask(
            "its masks are not named after their images, but their folders are.",
            {"the masks in one folder together mark one class": {"masks": pattern}},
        )
    layout = f"the {config.layout} layout" if config.layout else "a known layout"
    if config.images or config.masks:
        layout = f"the files that `images` and `masks` in {CONFIG_FILE} choose"
    lines = [
        f"{folder.annotation_file or folder.root}: found {counted(len(folder.images), 'image')} "
        f"but no labels in {layout}.",
        *_advice(folder, suspects),
    ]
    lines += [f"{reason}." for reason in dict.fromkeys(folder.accounted.values()) if reason]
    if suspects:
        lines.append(f"Not read: {summarised(map(folder.relative, suspects))}.")
    lines.append(
        "Give the folder that holds both images and labels: mask files, or an export in the COCO, "
        "CVAT, Label Studio, LabelMe, nnU-Net, VOC or YOLO format. Masks that are not found can "
        f'be declared in {CONFIG_FILE}, as in `images: "photos/{{id}}.jpg"` and '
        '`masks: "drawn/{id}_v2.png"`.'
    )
    return ForesegError("\n".join(lines))


def _advice(folder: Folder, files: list[Path]) -> Iterator[str]:
    """A line for each format that is recognised and not read."""
    documents = [file for file in files if file.suffix.lower() in (".json", ".xml", ".csv")][:20]

    def advice_on(file: Path) -> str:
        by_name = (a for p, a in _ADVICE_BY_NAME.items() if re.search(p, file.name, re.IGNORECASE))
        markers = _ADVICE_BY_CONTENT if file in documents else {}
        by_content = (a for marker, a in markers.items() if contains_any(file, marker))
        return next(by_name, "") or next(by_content, "")

    for advice, (first, *others) in grouped(files, advice_on).items():
        likewise = f" Likewise {some(map(folder.relative, others))}." if others else ""
        if advice:
            yield f"{folder.relative(first)} {advice}{likewise}"


def _masks_of_objects(folder: Folder, suspects: list[Path]) -> str:
    """A pattern for masks of any name in a folder that is called after their image."""
    stems = {file.stem for file in set(folder.images) - set(suspects)}
    for file in [file for file in suspects if is_image(file)][:1]:
        for depth, name in enumerate(folders := folder.folders(file)):
            if name in stems:
                return "/".join(["**/{id}", *folders[depth + 1 :], f"*{file.suffix}"])
    return ""

"""From a folder's files to a list of images with their labels.

1. `folder` lists the files, reads foreseg.yaml and finds the class lists.
2. A reader pairs images with labels: one of `formats`, or `mask_folders` for plain masks. That one
   tells masks from images (`patterns`, `words`, `looks`), pairs them (`matching`), and settles
   several masks for one image (`layers`, `series`) or none (`pairing`).
3. `splits` divides the pairs.
4. `leftovers` accounts for every other file.

At each step, what is declared comes before a guess, and two readings are a question.
"""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from foreseg.data.disk import read_bytes
from foreseg.data.images import verify_image
from foreseg.data.listing import Entry, Listing
from foreseg.data.readers import mask_folders
from foreseg.data.readers.folder import Folder, gc_paused
from foreseg.data.readers.formats import (
    ade20k,
    cityscapes,
    coco,
    cvat,
    label_studio,
    labelme,
    nnunet,
    panoptic,
    voc,
    yolo,
)
from foreseg.data.readers.leftovers import account_for_files, no_labels
from foreseg.data.readers.looks import same_regions
from foreseg.data.readers.splits import divide
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import spaced

Reader = Callable[[Folder], Listing | None]

# The most specific come first: an ADE20K folder is also a folder of images and masks.
_READERS: dict[str, Reader] = {
    "cityscapes": cityscapes.read,
    "ade20k": ade20k.read,
    "voc": voc.read,
    "cvat": voc.read,
    "nnunet": nnunet.read,
    "labelme": labelme.read,
    "coco": coco.read,
    "panoptic": panoptic.read,
    "cvat-xml": cvat.read,
    "label-studio": label_studio.read,
    "yolo": yolo.read,
    "folders": mask_folders.read,
    "roboflow": mask_folders.read,
}
_DOCUMENT_READERS = coco.read, panoptic.read, cvat.read, label_studio.read


@gc_paused()
def list_folder(folder: Folder) -> Listing:
    """The folder's entries. What was assumed and passed over goes to its findings."""
    readers = _readers_for(folder)
    while readers:
        attempt = folder.attempt()
        if listing := readers.pop(0)(attempt):
            break
        folder.accounted = attempt.accounted
    else:
        raise no_labels(folder)
    if not (listing.exact_edges or folder.config.masks or folder.annotation_file):
        _check_other_formats(attempt, listing, readers)
    if not listing.has_own_splits or folder.config.splits:
        listing.entries[:] = divide(attempt, listing.entries)
    folder.findings.update(attempt.findings)
    attempt.findings = folder.findings
    account_for_files(attempt, listing)
    _check_names(listing, folder)
    return listing


def _readers_for(folder: Folder) -> list[Reader]:
    if folder.annotation_file:
        return list(_DOCUMENT_READERS)
    if layout := folder.config.layout:
        if layout not in _READERS:
            raise ForesegError(f"`layout: {layout}` is not one of {', '.join(_READERS)}.")
        return [_READERS[layout]]
    if folder.config.masks:
        return [mask_folders.read, yolo.read, labelme.read]
    readers = list(dict.fromkeys(_READERS.values()))
    if any(folder.parse(file).role == "masks" for file in folder.images):
        readers.remove(yolo.read)  # mask files are the more exact labels
        readers.append(yolo.read)
    return readers


def _check_other_formats(folder: Folder, listing: Listing, readers: list[Reader]) -> None:
    """Ask which labels are meant if the files left over hold others, in another format."""
    images = {entry.image for entry in listing.entries}
    taken = (
        {f for entry in listing.entries for f in entry.files} | folder.accounted.keys()
    ) - images
    for read in readers:
        if all(file in taken or file in images for file in folder.files):
            return
        try:
            other = read(folder.attempt(without=taken))
            if not other or not other.entries:
                continue
            if not _differ(listing, other):
                files = {f for entry in other.entries for f in entry.files if f != entry.image}
                folder.pass_over(
                    files, f"Labels that repeat the {listing.layout} ones are left out"
                )
                taken |= files
                continue
        except ForesegError:  # no second reading; its files are reported as unused
            continue
        raise folder.ask(
            "it holds labels in two formats, and they differ.",
            {
                f"read {each.entries[0].where} and the like": {"layout": each.layout}
                for each in (listing, other)
                if each.entries
            },
        )


def _differ(listing: Listing, other: Listing) -> bool:
    """Judged by a few images. Two ways to draw one outline differ along its edge."""

    def stem(entry: Entry) -> str:
        name = entry.name.removesuffix("/img").removesuffix("_json")  # LabelMe's converter
        return name.rpartition("/")[2]

    by_stem = {stem(entry): entry for entry in listing.entries}
    by_image = {entry.image: entry for entry in listing.entries}
    labelled = [entry for entry in other.entries if entry.inputs]
    for entry in spaced(labelled, 8):
        if isinstance(entry.image, Path):
            size = verify_image(read_bytes(entry.image), entry.image).size
            theirs = entry.read_labels(size).values
            if theirs.max() <= 0:  # nothing, or only boxes
                continue
            own = by_image.get(entry.image) or by_stem.get(stem(entry))
            if not own or not same_regions(own.read_labels(size).values, theirs, iou=0.8):
                return True
    return False


def _check_names(listing: Listing, folder: Folder) -> None:
    if not listing.entries and not folder.findings.problems:
        raise ForesegError(f"{folder.root}: has the {listing.layout} layout but no labelled image.")
    times = Counter((entry.split, entry.name) for entry in listing.entries)
    repeated = [entry for entry in listing.entries if times[entry.split, entry.name] > 1]
    if len(rivals := sorted({entry.document for entry in repeated if entry.document})) > 1:
        split = repeated[0].split
        own = {entry.document for entry in listing.entries if entry.split == split}
        others = sorted(folder.relative(file) for file in own if file and file not in rivals)
        readings = {
            path: {"splits": {split or "train": [path, *others]}}
            for path in map(folder.relative, filter(own.__contains__, rivals))
        }
        raise folder.ask("several files label the same images.", readings)
    for entry in repeated:
        folder.findings.problems.append(
            f"{entry.where}: is one of several sets of labels for {entry.name}. Keep one."
        )

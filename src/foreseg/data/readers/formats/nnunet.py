"""nnU-Net's layout for 2D images: imagesTr/a_0000.png, labelsTr/a.png and dataset.json."""

import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from foreseg.data.documents import read_json, validated
from foreseg.data.listing import Entry, Listing
from foreseg.data.names import LabelMap
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.pairing import mask_entry, report_lost_images, without_labels
from foreseg.errors import ForesegError

_CHANNEL = re.compile(r"(.+)_(\d{4})")


class _Description(BaseModel):
    labels: dict[str, int | list[int] | str]
    """Ids by name, or in nnU-Net's first version names by id."""


def read(folder: Folder) -> Listing | None:
    files = [f for f in folder.named("dataset.json") if folder.images_in(f.parent / "labelsTr")]
    if not files:
        return None
    folder.use(*files)
    return Listing("nnunet", [e for f in files for e in _entries(folder, f, len(files) == 1)])


def _entries(folder: Folder, file: Path, is_alone: bool) -> Iterator[Entry]:
    label_map = folder.configured or _label_map(file)
    prefix = "" if is_alone else f"{folder.relative(file.parent)}/"
    for ending, split in ("Tr", "train"), ("Ts", "test"):
        images = folder.images_in(file.parent / f"images{ending}")
        named = [(match, i) for i in images if (match := _CHANNEL.fullmatch(i.stem))]
        if len(channels := sorted({match[2] for match, _ in named})) > 1:
            images_in, labels_in = (folder.relative(file.parent / n) for n in ("images", "labels"))
            shared: dict[str, object] = {
                "classes": dict(label_map.names),
                "masks": f"{labels_in}Tr/{{id}}",
            }
            raise folder.ask(
                "each channel is a file of its own, and one of them can be read.",
                {
                    f"channel {c}": {"images": f"{images_in}Tr/{{id}}_{c}"} | shared
                    for c in channels
                },
            )
        cases = {image.stem: image for image in images} | {match[1]: i for match, i in named}
        masks = folder.images_in(file.parent / f"labels{ending}")
        found = {mask: cases[mask.stem] for mask in masks if mask.stem in cases}
        for mask, image in found.items():
            yield mask_entry(prefix + mask.stem, split, image, mask, label_map)
        if split == "train":
            report_lost_images(folder, [mask for mask in masks if mask not in found])
            yield from without_labels(folder, images, found.values())


def _label_map(file: Path) -> LabelMap:
    names = []
    for key, value in validated(_Description, read_json(file), file).labels.items():
        if isinstance(value, str) and key.isdecimal() and not value.isdecimal():
            names.append((int(key), value))
        elif len(ids := value if isinstance(value, list) else [value]) == 1 and (
            re.fullmatch(r"\d{1,9}", str(ids[0]))
        ):
            names.append((int(ids[0]), key))
        else:
            raise ForesegError(
                f"{file}: {key!r} is not one id, and a pixel has one class. Name each id in "
                "foreseg.yaml, as in `classes: {1: core, 2: rim}`."
            )
    return LabelMap.of(file, names)

"""One reader for each format."""

from pathlib import Path

from foreseg.data.disk import read_lines
from foreseg.data.images import find_images
from foreseg.data.listing import Entry, Listing
from foreseg.data.names import Legend
from foreseg.errors import ForesegError

VOC = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)


def _pairs(root: Path, masks: str, folders: dict[str, str]) -> list[Entry]:
    return [
        Entry(image.stem, split, image, root / masks / folder / f"{image.stem}.png")
        for split, folder in folders.items()
        if (root / "images" / folder).is_dir()
        for image in find_images(root / "images" / folder)
    ]


def read_listing(folder: Path) -> Listing:
    for inner in ("", "VOC2012", "VOCdevkit/VOC2012", "ADEChallengeData2016"):
        root = folder / inner
        if (root / "JPEGImages").is_dir():
            lists = root / "ImageSets" / "Segmentation"
            aug = (lists / "train_aug.txt").exists()
            parts = {
                "train": ("train_aug", "SegmentationClassAug") if aug else ("train", ""),
                "val": ("val", ""),
            }
            entries = [
                Entry(
                    name,
                    split,
                    root / "JPEGImages" / f"{name}.jpg",
                    root / (masks or "SegmentationClass") / f"{name}.png",
                )
                for split, (file, masks) in parts.items()
                for _, name in read_lines(lists / f"{file}.txt")
            ]
            return Listing("voc", Legend.in_order("VOC", VOC.split()), entries)
        if (table := root / "objectInfo150.txt").exists():
            names = [x.split("\t")[-1].split(",")[0].strip() for _, x in read_lines(table)[1:]]
            entries = _pairs(root, "annotations", {"train": "training", "val": "validation"})
            return Listing("ade20k", Legend.in_order(table, ["background", *names]), entries)
        if (table := root / "classes.txt").exists():
            legend = Legend.in_order(table, (line for _, line in read_lines(table)))
            entries = _pairs(root, "masks", {"train": "train", "val": "val"})
            return Listing("folders", legend, entries)
    raise ForesegError(f"{folder} does not exist or holds no layout that foreseg reads.")

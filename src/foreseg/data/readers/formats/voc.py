"""PASCAL VOC's layout, which CVAT's mask export and LabelMe's converter also use."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from foreseg.data.listing import Entry, Listing
from foreseg.data.masks import decode_mask
from foreseg.data.names import BACKGROUND_NAME, VOID_NAME, LabelMap, class_key, colour_code
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.pairing import mask_entry, without_labels
from foreseg.data.readers.splits import read_split_list
from foreseg.data.readers.words import split_in
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped, spaced

_CLASSES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)
_AUGMENTED_LISTS = ("train_aug.txt", "trainaug.txt")
_MASKS = ("SegmentationClassPNG", "SegmentationClass")
_AUGMENTED_MASKS = "SegmentationClassAug"


def read(folder: Folder) -> Listing | None:
    roots = {
        folder.root.joinpath(*folders[:depth])
        for folders in folder.image_folders
        for depth, name in enumerate(folders)
        if name in (*_MASKS, _AUGMENTED_MASKS)
    }
    if not (all_roots := roots):
        return None
    if len(roots) > 1 and (latest := {root for root in roots if root.name == "VOC2012"}):
        folder.findings.assumptions.append("Of the VOC years here, only VOC2012 is read.")
        roots = latest
    voc_roots = [_VocRoot(folder, root, alone=len(roots) == 1) for root in sorted(roots)]
    entries = [entry for voc_root in voc_roots for entry in voc_root.entries()]
    photos = {file for each in voc_roots for files in each.images.values() for file in files}
    inside = {file for root in all_roots for file in folder.images_in(root)} - photos
    folder.pass_over(
        inside - folder.accounted.keys(), "Other pictures in the VOC layout are left out"
    )
    has_lists = any(voc_root.lists for voc_root in voc_roots)
    if folder.named("labelmap.txt"):
        return Listing("cvat", entries, has_own_splits=has_lists)
    is_pascal = all(voc_root.label_map is _PASCAL for voc_root in voc_roots)
    return Listing(
        "voc", entries, is_pascal, exact_edges=is_pascal, has_own_splits=is_pascal or has_lists
    )


def _colour(index: int) -> int:
    """VOC's colour map: the bits of the id go to red, green and blue in turn, from the top bit."""
    return colour_code(
        *(sum((index >> 3 * bit + c & 1) << 7 - bit for bit in range(3)) for c in range(3))
    )


_NAMES = dict(enumerate([BACKGROUND_NAME, *_CLASSES.split()])) | {255: VOID_NAME}
_PASCAL = LabelMap.of(
    "PASCAL VOC's class list", [*_NAMES.items(), *((_colour(i), n) for i, n in _NAMES.items())]
)


class _VocRoot:
    """One folder with JPEGImages and SegmentationClass in it."""

    def __init__(self, folder: Folder, root: Path, *, alone: bool) -> None:
        self.folder, self.root = folder, root
        self.split = self.prefix = ""
        if not alone:  # the path to this root tells its images from those of the others
            self.split, _, name = folder.parse(root / "_")
            self.prefix = name.removesuffix("_")
        self.images = self._files("JPEGImages")
        self.masks = self._files(_MASKS[1]) | self._files(_MASKS[0])
        self.augmented = self._files(_AUGMENTED_MASKS)
        if not self.images:
            raise ForesegError(
                f"{root}: has masks but no images in JPEGImages. Copy them there, or in CVAT "
                'export again with "Save images".'
            )
        self.label_map = folder.label_map_for(root / "_") or self._default_label_map()
        self.lists = self._find_lists()

    def _files(self, name: str) -> dict[str, list[Path]]:
        return grouped(self.folder.images_in(self.root / name), lambda f: class_key(self._name(f)))

    def _name(self, file: Path) -> str:
        """JPEGImages/day/a.jpg is day/a."""
        return "/".join([*file.parts[len(self.root.parts) + 1 : -1], file.stem])

    def _default_label_map(self) -> LabelMap:
        """People put their own classes in VOC's layout, so the layout alone proves nothing."""
        masks, fits = self.augmented | self.masks, self.folder.may_have(_PASCAL)
        is_numbered = all(re.fullmatch(r"20\d\d_\d{6}", key) for key in masks)
        if is_numbered and fits:
            return _PASCAL
        is_called_voc = re.fullmatch(r"voc(devkit|\d{4})?", self.root.absolute().name.lower())
        if not (is_numbered or (is_called_voc and fits)):
            return LabelMap()
        examples = spaced([files[0] for files in masks.values()], 8)
        ids = {int(value) for mask in examples for value in np.unique(decode_mask(mask).values)}
        # PASCAL's objects have a void rim. Names that cannot cover its ids are misspelt.
        named = 0 if fits else len(self.folder.given_names)
        if 255 not in ids or max(ids - {255}, default=0) <= named:
            return LabelMap()
        self.folder.findings.assumptions.append(
            f"{self.root} has no classes.txt, so its classes are taken to be PASCAL VOC's."
        )
        return _PASCAL

    def entries(self) -> Iterator[Entry]:
        splits = self._splits()
        for split, keys in splits.items():
            # Where an image has both, train on SBD's mask and evaluate on VOC's.
            masks = self.masks | self.augmented if split == "train" else self.augmented | self.masks
            for key in keys:
                with self.folder.findings.collecting():
                    yield self._entry(split, self.images.get(key, []), masks[key])
        if self.label_map is not _PASCAL:  # most of VOC's images are for its other tasks
            unlabelled = self.images.keys() - self.masks.keys() - self.augmented.keys()
            images = [self.images[key][0] for key in sorted(unlabelled)]
            yield from without_labels(self.folder, images, [], default="skip")
        unlisted = self.masks.keys() - set().union(*splits.values())
        files = (self.masks[key][0] for key in unlisted)
        self.folder.pass_over(files, "Masks in no split's list are left out")

    def _entry(self, split: str, images: list[Path], masks: list[Path]) -> Entry:
        if not images:
            raise ForesegError(f"{masks[0]}: has no image of the same name in JPEGImages.")
        for files in (images, masks):
            if len(files) > 1:
                raise ForesegError(f"{files[0]}: has the same name as {files[1]}. Keep one.")
        name = unicodedata.normalize("NFC", self.prefix + self._name(images[0]))
        if not (split or self.lists or self.label_map is _PASCAL):
            split = self.folder.parse(images[0]).split
        return mask_entry(name, self.split or split, images[0], masks[0], self.label_map)

    def _find_lists(self) -> dict[str, Path]:
        lists = {
            split: file
            for file in self.folder.with_suffix(".txt")
            if file.parent == self.root / "ImageSets" / "Segmentation"
            and (split := split_in(file.stem))
            and file.stem.isalpha()
        }
        augmented = [f for f in self.folder.named(*_AUGMENTED_LISTS) if f.is_relative_to(self.root)]
        if augmented and not self.augmented:
            raise ForesegError(
                f"{augmented[0]}: lists the SBD images, but {self.root / _AUGMENTED_MASKS} is "
                "missing. `foreseg download voc DIR` lays out both."
            )
        if augmented:
            lists["train"] = augmented[0]
        self.folder.use(*(f for f in self.folder.named("default.txt") if self.root in f.parents))
        if self.label_map is _PASCAL:
            lists.pop("test", None)  # its labels are not public
        return lists

    def _splits(self) -> dict[str, list[str]]:
        labelled = self.masks | self.augmented
        splits = {s: read_split_list(self.folder, file, labelled) for s, file in self.lists.items()}
        if self.augmented and not any(
            f.name.lower() in _AUGMENTED_LISTS for f in self.lists.values()
        ):
            self.folder.findings.assumptions.append(
                f"There is no train_aug.txt, so train is all of {_AUGMENTED_MASKS} outside val."
            )
            splits["train"] = sorted(labelled.keys() - set(splits.get("val", [])))
        if "train" not in splits and (rest := labelled.keys() - set().union(*splits.values())):
            splits[""] = sorted(rest)
        return splits

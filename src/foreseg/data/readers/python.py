"""Any indexable data set of (image, mask) pairs, such as a list or a PyTorch `Dataset`."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np

from foreseg.data.config import DataConfig, label_map_of
from foreseg.data.documents import validated
from foreseg.data.images import as_raster
from foreseg.data.listing import Entry, Listing
from foreseg.data.masks import RawMask, as_raw_mask, match_size
from foreseg.data.raster import Raster
from foreseg.data.readers.words import split_in
from foreseg.data.resizing import Size
from foreseg.errors import ForesegError


@runtime_checkable
class Pairs(Protocol):
    """It may also have `classes`, the names in id order or by id, and `split = "val"`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def list_pairs(pairs: Pairs) -> Listing:
    if not isinstance(pairs, Pairs) or isinstance(pairs, Mapping) or not len(pairs):
        raise ForesegError(
            "The data must be a path, or a data set with a length that gives (image, mask) by "
            f"index and is not empty. This {type(pairs).__name__} is neither."
        )
    lock = threading.Lock()  # a user's data set need not be thread-safe

    def pair(index: int) -> Sequence[Any]:
        item = pairs[index]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ForesegError(f"Item {index} is a {type(item).__name__}, not (image, mask).")
        return item

    def read_image(index: int) -> Raster:
        with lock:
            return as_raster(pair(index)[0], f"The image of item {index}")

    def read_labels(index: int, where: str, size: Size) -> RawMask:
        with lock:
            return match_size(as_raw_mask(pair(index)[1], where), size, where)

    first = read_image(0).pixels
    if first.dtype.kind == "f" and first.shape[2] == 3 and -3 < first.min() < 0 and first.max() < 3:
        raise ForesegError(
            f"The image of item 0: its values run from {first.min():g} to {first.max():g}. Give "
            "it without normalisation: foreseg normalises images itself."
        )
    if not all(np.array_equal(first, read_image(0).pixels, equal_nan=True) for _ in range(10)):
        raise ForesegError(
            "The data set gives another image each time item 0 is read. Turn its random "
            "transforms off: foreseg augments images and masks itself."
        )
    source = "The data set's `classes`"
    config = validated(DataConfig, {"classes": getattr(pairs, "classes", [])}, source)
    label_map = label_map_of(source, config.classes)
    split = "val" if split_in(str(getattr(pairs, "split", ""))) in ("val", "test") else ""
    entries = []
    for index in range(len(pairs)):
        where = f"The mask of item {index}"
        image, labels = partial(read_image, index), partial(read_labels, index, where)
        entries.append(Entry(f"{index:08d}", split, image, labels, label_map, where, inputs=None))
    return Listing("python", entries, fixed_splits=True)

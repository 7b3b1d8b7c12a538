"""From what the user names to checked samples."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from foreseg.cache import digest
from foreseg.data.disk import read_bytes
from foreseg.data.images import open_image, read_image
from foreseg.data.listing import Entry
from foreseg.data.readers import read_listing
from foreseg.data.sample import IGNORE, Mask, Sample, Split
from foreseg.errors import ForesegError
from foreseg.threads import map_ahead


class Pairs(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Data: TypeAlias = str | os.PathLike[str] | Split | Pairs


def _read_mask(path: Path) -> Mask:
    with open_image(read_bytes(path), path) as image:
        mask = np.asarray(image).astype(np.int16)
    mask[mask == 255] = IGNORE
    return mask


def _sample(entry: Entry) -> Sample:
    mask = _read_mask(entry.mask)
    flat = mask.ravel().astype(np.int64)
    flat[flat == IGNORE] = 255
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    values = np.unique(flat[starts]).tolist()
    labels = [(value, IGNORE if value == 255 else value) for value in values]
    return Sample(
        entry.name,
        partial(read_image, entry.image),
        partial(_read_mask, entry.mask),
        frozenset(values) - {0, 255},
        digest(read_bytes(entry.image)),
        digest(digest(mask.shape, flat[starts].tobytes(), starts.tobytes()), labels),
    )


def open_split(
    data: Data, split: Literal["train", "val"], *, names: Sequence[str] | None = None
) -> Split:
    if isinstance(data, Split):
        return data
    assert isinstance(data, str | os.PathLike)
    listing = read_listing(Path(data))
    entries = sorted((e for e in listing.entries if e.split == split), key=lambda e: e.name)
    if not entries:
        raise ForesegError(f"{data} has no {split} split.")
    samples = tuple(map_ahead(_sample, entries))
    return Split(tuple(listing.legend.ids.values()), samples, listing.layout, str(data))

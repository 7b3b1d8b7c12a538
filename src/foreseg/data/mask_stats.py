"""The size, digests and value counts of each image and mask, cached between runs."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from foreseg.data.disk import reading
from foreseg.data.edges import find_smoothing
from foreseg.data.images import inspect_image
from foreseg.data.limits import MAX_CLASSES
from foreseg.data.listing import Entry
from foreseg.data.masks import NO_DATA, MaskKind
from foreseg.data.raster import both_valid
from foreseg.errors import ForesegError
from foreseg.runtime.cache import Cache, digest

T = TypeVar("T")

_CACHE = Cache("surveys", max_bytes=512 * 2**20)  # 0.1.0's folder, so that its entries get trimmed
_VERSION = 4  # raise it when `MaskStats` changes, or how it is computed


class MaskStats(NamedTuple):
    """Statistics of an entry that do not depend on which classes its values stand for."""

    height: int
    width: int
    image_digest: str
    values_digest: str
    kind: MaskKind
    values: list[int]
    counts: list[int]
    colours: list[int]
    """The palette's colour for each value, if there is a palette."""
    solid: list[int]
    """The values that are not just blends along anti-aliased edges: usually all of them."""
    ambiguous: bool
    """Whether blends often equal solid values, so that the two cannot be told apart."""
    notes: dict[str, float]
    is_deep: bool
    band_count: int
    no_data: int
    """The pixels without data in the image or in the mask. `counts` leaves them out."""
    image_has_gaps: bool


@dataclass(frozen=True)
class StatsCache:
    """Results of the previous scan of the same data, for the entries whose files are unchanged."""

    stored: dict[str, Any]
    used: dict[str, Any]

    def get(self, entry: Entry, options: object, compute: Callable[[], T]) -> T:
        """`compute()`, or its stored result, in which JSON has made tuples into lists."""
        if entry.inputs is None:
            return compute()
        image = entry.image if isinstance(entry.image, Path) else None
        key = digest(options, *map(_fingerprint, (image, *entry.inputs)))
        self.used[key] = self.stored[key] if key in self.stored else compute()
        return self.used[key]


def _fingerprint(item: object) -> object:
    if not isinstance(item, Path):
        return item
    with reading(item):
        status = item.stat()
    # The change time moves even when a copy or an unzip restores the modification time.
    return item.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def open_stats_cache(source: str) -> Iterator[StatsCache]:
    key = digest(_VERSION, str(Path(source).absolute()))
    cache = StatsCache(json.loads(_CACHE.get(key) or "{}"), used={})
    yield cache
    if cache.used.keys() - cache.stored.keys():
        _CACHE.put(key, json.dumps(cache.used).encode())
        _CACHE.trim()


def measure_mask(entry: Entry, exact_edges: bool) -> MaskStats:
    image, image_digest = inspect_image(entry.image)
    raw = entry.read_labels(image.size)
    valid, no_data = both_valid(image.valid, raw.valid), 0
    if valid is not None:  # they take a value that the mask has anyway
        no_data = valid.size - int(np.count_nonzero(valid))
        filler = raw.values.flat[valid.argmax()]
        raw = replace(raw, values=np.where(valid, raw.values, filler))
    flat = raw.values.ravel()  # run-length encoded, because a mask has far fewer runs than pixels
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    runs, lengths = flat[starts].astype(np.int64), np.diff(starts, append=flat.size)
    values, inverse = np.unique(runs, return_inverse=True)
    if len(values) > 2 * MAX_CLASSES:
        raise ForesegError(f"{entry.where}: has {len(values):,} values, so it is not a mask.")
    may_be_smooth = raw.kind in ("ids", "colours") and not exact_edges
    smoothing = find_smoothing(raw.values, runs, lengths) if may_be_smooth else None
    solid, ambiguous = smoothing or (values.tolist(), False)
    notes = dict(raw.notes)
    counts, gaps = np.bincount(inverse, lengths).astype(np.int64), []
    if valid is not None:
        counts[values == filler] -= no_data
        notes[NO_DATA], gaps = no_data / valid.size, [np.packbits(valid).tobytes()]
    if image.is_oriented:
        notes["An EXIF tag rotates the image, and the labels apply to the rotated image"] = 0.0
    return MaskStats(
        *image.size,
        image_digest=image_digest,
        values_digest=digest(raw.values.shape, runs.tobytes(), starts.tobytes(), *gaps),
        kind=raw.kind,
        values=values.tolist(),
        counts=counts.tolist(),
        colours=[raw.palette[value] for value in values] if raw.palette else [],
        solid=solid,
        ambiguous=ambiguous,
        notes=notes,
        is_deep=image.is_deep,
        band_count=image.band_count,
        no_data=no_data,
        image_has_gaps=image.valid is not None,
    )

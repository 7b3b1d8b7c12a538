"""Telling masks from photos by their pixels, for files whose names do not say."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foreseg.data.disk import read_bytes
from foreseg.data.edges import has_square
from foreseg.data.images import open_image
from foreseg.data.masks import decode_mask
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped, spaced

_SIDE = 512
_MOST_VALUES = 4096
_WORD = re.compile(r"[^\W\d_]+")


def looks_like_mask(file: Path) -> bool:
    """Whether a file is made of flat regions. A photo has texture somewhere."""
    try:
        if file.suffix.lower() in (".jpg", ".jpeg", ".png") and _is_plainly_a_photo(file):
            return False
        values = decode_mask(file).values
    except ForesegError:
        return False
    step = 1 + max(values.shape) // _SIDE
    values = values[::step, ::step]
    rough = (values[1:, 1:] != values[1:, :-1]) | (values[1:, 1:] != values[:-1, 1:])
    count = len(np.unique(values))
    return count <= 16 or (count <= _MOST_VALUES and not has_square(rough, 7))


def _is_plainly_a_photo(file: Path) -> bool:
    """A quick test on a small copy. A JPEG mask has only two tones, apart from its edges."""
    with open_image(read_bytes(file), file) as image:
        is_lossless = image.format == "PNG"
        image.draft("L", (_SIDE, _SIDE))
        image.thumbnail((_SIDE, _SIDE), Image.Resampling.NEAREST, reducing_gap=None)
        if is_lossless:
            return image.mode.startswith("RGB") and image.getcolors(_MOST_VALUES) is None
        levels = np.asarray(image.convert("L"))
    return bool(((levels > 0.2 * levels.max()) & (levels < 0.7 * levels.max())).mean() > 0.1)


def mask_like(files: Iterable[Path], looks: Callable[[Path], bool]) -> set[Path]:
    """The files that look like masks, judged by a few of each series of similar names."""
    return {f for series in _series(files) if all(map(looks, spaced(series, 3))) for f in series}


def _series(files: Iterable[Path]) -> Iterator[list[Path]]:
    """Files whose folders, suffix, first word and last word are the same, rare words apart."""
    by_folder = grouped(files, lambda file: file.parts[:-1])
    plain = {parts: [re.sub(r"\d+", "", name) for name in parts] for parts in by_folder}
    usual = _most_common((n for parts, fs in by_folder.items() for n in plain[parts] * len(fs)), 60)
    for alike in grouped(by_folder, lambda ps: tuple(n for n in plain[ps] if n in usual)).values():
        words = {f: _WORD.findall(f.stem) or [""] for parts in alike for f in by_folder[parts]}
        first, last = (_most_common((w[end] for w in words.values()), 8) for end in (0, -1))
        keys = {
            f: (f.suffix, w[0] in first and w[0], w[-1] in last and w[-1]) for f, w in words.items()
        }
        yield from grouped(keys, keys.__getitem__).values()


def _most_common(words: Iterable[str], count: int) -> set[str]:
    return {word for word, _ in Counter(words).most_common(count)}


def same_regions(first: NDArray[np.integer], second: NDArray[np.integer], iou: float) -> bool:
    """Whether each region of either mask matches one of the other by `iou`, whatever its value."""
    if first.shape != second.shape:
        return False
    (_, rows, own), (_, columns, other) = (
        np.unique(mask.ravel(), return_inverse=True, return_counts=True) for mask in (first, second)
    )
    pairs, shared = np.unique(rows * len(other) + columns, return_counts=True)
    matches = shared >= iou * (own[pairs // len(other)] + other[pairs % len(other)] - shared)
    return len(own) == len(other) == int(matches.sum())

"""What the words in a folder's name hint at: a split, and whether it holds images or masks."""

import re
from collections.abc import Iterable
from functools import cache

from foreseg.runtime.grouping import grouped

Folders = tuple[str, ...]
"""The names of the folders between the data's root and a file."""

SPLITS = ("train", "val", "test")
SPLIT_WORD = re.compile("train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?", re.IGNORECASE)
MASK_SUFFIX = re.compile(
    r"(.+)[ _.-](?:masks?|labels?|gt|seg|segmentation|annotation)", re.IGNORECASE
)

_KEYWORDS = {
    "train": "train training",
    "val": "val valid validation",
    "test": "test testing",
    "images": "images image img imgs jpegimages photos",
    "masks": "masks mask labels label annotations annotation annot ann gt groundtruth truth "
    "seg segmentation segmentations targets",
    "": "dir set",
}
_KEYWORD_TAGS = {word: tag for tag, words in _KEYWORDS.items() for word in words.split()}
_KEYWORD = re.compile("|".join(sorted(_KEYWORD_TAGS, key=len, reverse=True)))


@cache
def tags(name: str) -> frozenset[str]:
    """The split and role in a name such as train_masks. Empty if it has other words."""
    letters = re.sub(r"[\s_-]|20\d\d", "", name.lower())
    if _KEYWORD.sub("", letters):
        return frozenset()
    return frozenset(_KEYWORD_TAGS[word] for word in _KEYWORD.findall(letters))


def split_in(text: str) -> str:
    """The split that a name such as instances_val2017 mentions, if it mentions just one."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)
    splits = {_KEYWORD_TAGS.get(word.lower()) for word in words} & set(SPLITS)
    return str(splits.pop()) if len(splits) == 1 else ""


def split_folders(paths: Iterable[Folders]) -> dict[Folders, str]:
    """The split of each folder that is one, among `paths` and the folders above them.

    A name with other words needs a sibling to confirm it: train_data is a split beside val_data or
    val, and train_station is none beside test_tube.
    """
    folders = {path[: depth + 1] for path in paths for depth in range(len(path))}
    found = {}
    for siblings in grouped(folders, lambda folder: folder[:-1]).values():
        parsed = {f: _around_split(f[-1]) for f in siblings if SPLIT_WORD.search(f[-1])}
        plain = {split for folder, (split, _) in parsed.items() if tags(folder[-1])}
        alike = grouped(parsed.values(), lambda pair: pair[1])
        for folder, (split, rest) in parsed.items():
            is_beside_plain = plain - {split} and split_in(folder[-1])
            if tags(folder[-1]) or is_beside_plain or len(set(alike[rest])) > 1:
                found[folder] = split
    return found


def _around_split(name: str) -> tuple[str, str]:
    """The split in a name, and its other letters. trainval is train."""
    named = {_KEYWORD_TAGS.get(word.lower()) for word in SPLIT_WORD.findall(name)}
    rest = re.sub(r"^\w\. |[\W\d_]", "", SPLIT_WORD.sub("", name.lower()))
    return next((split for split in SPLITS if split in named), ""), rest

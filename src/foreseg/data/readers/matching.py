"""Matching label files with images by what their names and their folders share.

A name is an id with words around it: 1_sat and 1_mask share the id 1, in the *forms* `{id}_sat` and
`{id}_mask`. Of the folders, only the words that both images and labels use have to agree.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from foreseg.data.images import IMAGE_SUFFIXES
from foreseg.data.names import class_key
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.words import Folders, tags
from foreseg.runtime.grouping import grouped

PLAIN = "{id}"
SEPARATOR = re.compile(r"[\s_.-]+")

_HEADS = [re.compile(rf"(?:[^\W\d_]+(?:[\s_.-]+|(?=\d))){{{words}}}") for words in (1, 2)]
_GLUED_TAIL = re.compile(r"(?<=\d)[^\W\d_]+$")
_INNER_WORD = re.compile(r"[\s_.-][^\W\d_]+(?=[\s_.-])")
_WORD_NEXT = re.compile(r"[^\s_.-]*[^\W\d_]|0000$")  # _0000 is nnU-Net's first channel
_DIGIT = re.compile(r"\d")
_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_ONE_DIGIT = str.maketrans("23456789", "11111111")

Forms = Iterable[tuple[str, str]]
"""The ids that a name may hold, each with the form that the name then has."""


class Candidate(NamedTuple):
    """A file, as matching sees it."""

    file: Path
    folders: Folders
    stem: str
    split: str
    splits: frozenset[str]
    """All that its folders mention."""
    is_exact: bool = False
    """Whether a pattern has declared `stem` to be the id."""
    label: str = ""
    """The class that a pattern has declared."""


class Match(NamedTuple):
    labels: Candidate
    form: str
    images: list[tuple[Candidate, str]]
    """Each with its form. There are several if the names do not decide."""

    @property
    def image(self) -> Candidate:
        return self.images[0][0]


def candidate(folder: Folder, file: Path) -> Candidate:
    folders, stem = folder.folders(file), unicodedata.normalize("NFC", file.stem)
    return Candidate(file, folders, stem, *folder.splits_of(folders))


def match_files(
    ranks: Sequence[Sequence[list[Candidate]]], labels: list[Candidate], *, loosely: bool = True
) -> list[Match]:
    """The `labels` that have an image, among `ranks` of groups of images.

    The earlier rank wins, then the closer name, then the earlier group.
    """
    stems = Counter(each.stem for each in labels)

    def no_id(each: Candidate) -> Forms:  # case_1/image.png and case_1/mask.png
        is_generic = tags(each.stem) or (stems[each.stem] > 1 and not _DIGIT.search(each.stem))
        return [("", each.stem)] if is_generic else []

    tiers: list[tuple[Callable[[Candidate], Forms], Callable[[Candidate], Forms]]]
    tiers = [(_whole, _with_image_suffix)]
    if loosely:
        tiers += [(_whole, _trimmed), (_loose, _loose), (lambda each: [("", each.stem)], no_id)]
    matches: dict[Path, Match] = {}
    for groups in ranks:
        sides = [
            (images, side, _places(images, side))
            for images in filter(None, groups)
            for side in _beside_and_apart(labels, images)
        ]
        for (image_forms, label_forms), (images, side, place) in product(tiers, sides):
            if left := [each for each in side if each.file not in matches]:
                images = [each for each in images if each.file not in matches]
                own = {each.file for each in images}
                if images and (left := [each for each in left if each.file not in own]):
                    matches |= _match(images, left, place, image_forms, label_forms)
    return _consistent([matches[each.file] for each in labels if each.file in matches])


def _beside_and_apart(
    labels: list[Candidate], images: list[Candidate]
) -> Iterable[list[Candidate]]:
    """Labels that lie among the images share all their folders, which others need not."""
    folders = {each.folders for each in images}
    return grouped(labels, lambda each: each.folders in folders).values()


def _match(
    images: list[Candidate],
    labels: list[Candidate],
    place: Callable[[Folders], tuple[frozenset[str], Folders]],
    image_forms: Callable[[Candidate], Forms],
    label_forms: Callable[[Candidate], Forms],
) -> dict[Path, Match]:
    index = defaultdict(list)
    for image in images:
        words, _ = place(image.folders)
        for key, form in image_forms(image):
            index[words, key].append((image, form))
    matches = {}
    for each in labels:
        words, names = place(each.folders)
        for key, form in label_forms(each):
            scored = [
                ((own == PLAIN, image.split == each.split, place(image.folders)[1] == names), n)
                for n, (image, own) in enumerate(index.get((words, key), ()))
                if (not image.split or not each.splits or image.split in each.splits)
                and not (key and _DIGIT.search(form) and _DIGIT.search(own))  # two other ids
            ]
            if scored:
                best = max(scored)[0]
                found = [index[words, key][n] for score, n in scored if score == best]
                matches[each.file] = Match(each, form, found)
                break
    return matches


def _consistent(matches: list[Match]) -> list[Match]:
    """Without chance matches: a lone cat_5 and a lone dog_5, among files that share whole names."""
    forms = {
        folders: Counter(match.images[0][1] for match in group)
        for folders, group in grouped(matches, lambda match: match.labels.folders).items()
    }

    def is_usual(match: Match) -> bool:
        counts, form = forms[match.labels.folders], match.images[0][1]
        if form == PLAIN or tags(words_of(form)):
            return True
        return counts[form] > counts[PLAIN] and 4 * counts[form] >= counts.total()

    return list(filter(is_usual, matches))


def words_of(form: str) -> str:
    return re.sub(r"\{id\}|\*", "", form).strip(" _.-")


def _whole(each: Candidate) -> Forms:
    return [(class_key(each.stem), PLAIN)]


def _with_image_suffix(each: Candidate) -> Iterator[tuple[str, str]]:
    yield class_key(each.stem), PLAIN
    stem, dot, suffix = each.stem.rpartition(".")
    if f".{suffix.lower()}" in IMAGE_SUFFIXES and stem:
        yield class_key(stem), PLAIN + dot + suffix


def _trimmed(each: Candidate) -> Forms:
    return ((class_key(core), form) for core, form in _forms(each.stem))


def _loose(each: Candidate) -> Forms:
    """Longest id first, whatever its separators and leading zeros."""
    forms = [(each.stem, PLAIN), *sorted(_forms(each.stem), key=lambda pair: -len(pair[0]))]
    return ((_ZEROS.sub("", SEPARATOR.sub("_", class_key(core))), form) for core, form in forms)


def _forms(stem: str) -> Iterator[tuple[str, str]]:
    """`stem` without words at its end, at its start or inside. A number belongs to the id."""
    ids, inner_words = _cuts(stem.translate(_ONE_DIGIT))
    for start, end in ids:
        yield stem[start:end], stem[:start] + PLAIN + stem[end:]
    for start, end in inner_words:
        yield stem[:start] + stem[end:], f"*{stem[start : end + 1]}*"


@lru_cache(4096)
def _cuts(stem: str) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The spans that may be the id, and those of inner words. Numbered names share them."""
    gaps = list(SEPARATOR.finditer(stem))[:-4:-1]
    ends = [g.start() for g in gaps if _WORD_NEXT.match(stem, g.end())]
    ends += [glued.start() for glued in _GLUED_TAIL.finditer(stem)]
    starts = [head.end() for pattern in _HEADS if (head := pattern.match(stem))]
    spans = [(start, end) for start in (0, *starts) for end in (len(stem), *ends) if start < end]
    return spans[1:], [word.span() for word in _INNER_WORD.finditer(stem)]


def _places(
    images: list[Candidate], labels: list[Candidate]
) -> Callable[[Folders], tuple[frozenset[str], Folders]]:
    """For a file's folders, the words that have to agree, and the names that break a tie."""
    sides = [{each.folders for each in side} for side in (images, labels)]

    def words(folders: Folders) -> set[str]:
        return {word for name in folders for word in SEPARATOR.split(class_key(name))}

    def varying(side: set[Folders]) -> set[str]:
        counts = Counter(word for folders in side for word in words(folders))
        return {word for word, count in counts.items() if count < len(side)}

    names = set.intersection(*({class_key(n) for fs in side for n in fs} for side in sides))
    shared = {word for word in names | (varying(sides[0]) & varying(sides[1])) if not tags(word)}

    @cache
    def place(folders: Folders) -> tuple[frozenset[str], Folders]:
        own = tuple(key for key in map(class_key, folders) if key in names)
        return frozenset((words(folders) | set(own)) & shared), own

    return place

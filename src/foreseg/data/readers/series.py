"""Choosing among several series of masks, or of images, that match the same files."""

import re
from pathlib import Path

import numpy as np

from foreseg.data.findings import counted
from foreseg.data.masks import RawMask, decode_mask
from foreseg.data.names import class_key
from foreseg.data.readers.folder import Folder, common_prefix
from foreseg.data.readers.layers import are_binary
from foreseg.data.readers.looks import same_regions
from foreseg.data.readers.matching import SEPARATOR, Candidate, Match
from foreseg.data.readers.words import SPLIT_WORD, tags
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped, spaced

Series = dict[str, list[Match]]
"""Matches by the pattern that their masks follow."""


def pattern_of(folder: Folder, file: Candidate, form: str, partner: Candidate) -> str:
    """A pattern for `file`, in which what its folders share with `partner`'s may vary."""
    shared = {word for name in partner.folders for word in SEPARATOR.split(class_key(name))} - {""}
    names = []
    for depth, (name, split) in enumerate(
        zip(file.folders, folder.splits_in(file.folders), strict=True)
    ):
        if depth < len(folder.common_folders):
            names.append(name)
        elif split:
            names.append(SPLIT_WORD.sub("{split}", name, count=1))
        else:
            parts = re.split(r"([\s_.-]+)", name)
            varies = [class_key(part) in shared and not tags(part) for part in parts]
            text = "".join("*" if v else part for part, v in zip(parts, varies, strict=True))
            names.append(re.sub(r"\*([\s_.-]*\*)+", "*", text))
    return "/".join([*names, form + file.file.suffix.lower()])


def check_one_image_series(folder: Folder, matches: list[Match]) -> None:
    """Ask which images are meant if most masks match several, such as a photo and a depth map."""
    tied = [match for match in matches if len(match.images) > 1]
    if 2 * len(tied) > len(matches):
        patterns = grouped(
            ((match, *image) for match in tied for image in match.images),
            lambda each: pattern_of(folder, each[1], each[2], each[0].labels),
        )
        covers = {p: {match.labels.file for match, *_ in found} for p, found in patterns.items()}
        if len(covers) > 1:
            raise folder.ask("several images match each mask.", _readings("images", covers))


def one_mask_series(folder: Folder, matches: list[Match]) -> list[Match]:
    """One mask for each image, or a question if other masks could be meant as well."""
    if len({match.image.file for match in matches}) == len(matches):
        return matches
    series = grouped(matches, lambda m: pattern_of(folder, m.labels, m.form, m.image))
    for pattern, reason in _spare_series(folder, series).items():
        folder.pass_over((match.labels.file for match in series.pop(pattern)), reason)
    covers = {p: {match.image.file for match in found} for p, found in series.items()}
    matches = [match for found in series.values() for match in found]
    if len(series) == 1 or len(set().union(*covers.values())) == len(matches):
        return matches
    readings = _readings("masks", covers)
    if all(are_binary(match.labels.file for match in found) for found in series.values()):
        readings["all of them together mark one class"] = {"masks": list(series)}
        if (pattern := _with_class(list(series))) and not folder.label_map_for(
            matches[0].labels.file
        ):
            readings["each is a class of its own"] = {"masks": pattern}
    raise folder.ask("it has several masks for one image.", readings)


def _spare_series(folder: Folder, series: Series) -> dict[str, str]:
    """The series that are no second reading, each with the reason."""
    flat = {
        pattern: found
        for pattern, found in series.items()
        if any(folder.looks_like_mask(match.labels.file) for match in spaced(found, 3))
    }
    if not flat:
        return {}
    main = min(
        flat, key=lambda p: (folder.parse(flat[p][0].labels.file).role != "masks", len(p), p)
    )
    masks = {match.image.file: match.labels.file for match in flat[main]}

    def repeats_main(found: list[Match]) -> bool:
        pairs = [
            (decode_mask(masks[m.image.file]), decode_mask(m.labels.file))
            for m in spaced(found, 20)
        ]
        is_drawn = any(np.ptp(first.values) for first, _ in pairs)
        return is_drawn and all(_is_copy(*pair) for pair in pairs)

    spare = {}
    has_training = any(m.image.split != "test" for found in flat.values() for m in found)
    for pattern, found in series.items():
        if pattern == main or not all(match.image.file in masks for match in found):
            continue
        if pattern not in flat:
            spare[pattern] = "Pictures that are no masks are left out"
        elif has_training and all(match.image.split == "test" for match in found):
            spare[pattern] = "Further masks of the test split alone are left out"
        elif folder.parse(flat[main][0].labels.file).role == "masks":
            try:
                if repeats_main(found):
                    spare[pattern] = f"Masks with the same regions as {main} are left out"
            except ForesegError:  # it is reported if that series is chosen
                continue
    return spare


def _is_copy(first: RawMask, second: RawMask) -> bool:
    """Whether two masks differ only in how they are shown. Other ids are other labels."""
    if first.kind == second.kind == "ids" and max(first.values.max(), second.values.max()) < 255:
        return np.array_equal(first.values, second.values)
    return same_regions(first.values, second.values, iou=1)


def _readings(key: str, covers: dict[str, set[Path]]) -> dict[str, dict[str, object]]:
    """Each pattern, together with those that cover other files than it does."""
    readings: dict[str, dict[str, object]] = {}
    for pattern in list(covers)[:12]:
        chosen, covered = [pattern], set(covers[pattern])
        for other, files in covers.items():
            if covered.isdisjoint(files):
                chosen.append(other)
                covered |= files
        title = f"{', '.join(sorted(chosen))}, for {counted(len(covered), 'image')}"
        readings[title] = {key: sorted(chosen) if len(chosen) > 1 else pattern}
        if len(covered) < len(set().union(*covers.values())):
            readings[title]["without_labels"] = "skip"
    return readings


def _with_class(patterns: list[str]) -> str:
    """One pattern for all, with `{class}` where they differ, if that is within one name."""
    words = [re.split(r"([/\s_.-])", pattern) for pattern in patterns]
    head, tail = common_prefix(*words), common_prefix(*map(reversed, words))[::-1]
    middles = ["".join(each[len(head) : len(each) - len(tail)]) for each in words]
    if all(middle and not re.search("[/{*]", middle) for middle in middles):
        return "".join([*head, "{class}", *tail])
    return ""

"""Mapping the values stored in masks to codes (ids or colours), and the codes to class names.

The same value means different things in different data: 255 is void in VOC and the object in a
binary mask. So the mapping is decided once for all masks that share a label map, not per file.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from foreseg.data.config import CONFIG_FILE
from foreseg.data.findings import Findings, question, some
from foreseg.data.mask_stats import MaskStats
from foreseg.data.names import (
    BACKGROUND_NAME,
    COLOUR,
    VOID_NAME,
    LabelMap,
    channels,
    class_key,
    distinct,
    format_code,
    is_foreground,
)
from foreseg.errors import ForesegError

_ON = COLOUR - 1
"""The code of a set pixel in a mask that can only be on or off."""
_WHITES = frozenset({255, 65535})
_GREY = 0x010101  # multiplied by a grey level, it gives 0xRRGGBB

Codes = dict[int, int]
"""The code of each value stored in one mask."""


def _by_colour(mask: MaskStats, names: dict[int, str]) -> Codes:
    """Codes for a label map that has colours: as colours where those fit, otherwise as ids."""
    as_ids = _as_stored(mask)
    if mask.kind == "palette":
        as_colours = dict(zip(mask.values, mask.colours, strict=True))
        renumbered = any(names.get(c) not in (None, names.get(v)) for v, c in as_colours.items())
        has_ids = min(names) < COLOUR
        return as_colours if not has_ids or (renumbered and _is_one_to_one(mask)) else as_ids
    if mask.kind == "colours":
        as_colours = as_ids
        as_ids = {code: code & 255 if _is_grey(code) else code for code in mask.values}
    else:
        step = 255 * _GREY if mask.kind == "binary" else _GREY
        as_colours = {v: COLOUR | v * step if 0 <= v <= 255 else v for v in mask.values}

    def fits(codes: Codes) -> bool:
        return all(codes[value] in names or codes[value] == COLOUR for value in mask.solid)

    if mask.kind == "colours":
        return as_ids if fits(as_ids) and not fits(as_colours) else as_colours
    return as_colours if fits(as_colours) or min(names) >= COLOUR else as_ids


def _is_one_to_one(mask: MaskStats) -> bool:
    return len(set(mask.colours)) == len(mask.colours)


def _as_stored(mask: MaskStats) -> Codes:
    on = mask.kind == "binary"
    return {value: _ON if on and value else value for value in mask.values}


def _is_grey(code: int) -> bool:
    return len(set(channels(code))) == 1


def _palette_holds_ids(masks: list[MaskStats], names: dict[int, str]) -> bool:
    """Whether these were grey masks until a PNG optimiser moved their ids into a palette."""
    colours = {code for mask in masks for code in mask.colours}
    levels = {code & 255 for code in colours}
    pairs = (pair for mask in masks for pair in zip(mask.values, mask.colours, strict=True))
    if all(value + (code & 255) == 255 for value, code in pairs):
        return False  # ImageJ's inverting lookup table, which only changes how a mask is shown
    if levels <= {0, 255} and sum(map(is_foreground, names.values())) > 1:
        return False  # white is just the colour that was chosen for a class
    return (
        all(map(_is_grey, colours))
        and levels <= names.keys() | {0, 255}
        and levels != {0}
        and all(map(_is_one_to_one, masks))
    )


@dataclass
class CodeAssigner:
    """Decides the codes of the `masks` that share a label map, and completes that map's names."""

    label_map: LabelMap
    masks: Sequence[MaskStats]
    given_names: list[str]
    """The foreground classes that the user passed."""
    ignored: set[int]
    """The codes that are declared void."""
    where: str
    findings: Findings

    def assign(self) -> tuple[list[Codes], dict[int, str]]:
        """The codes of each mask, and the name of each code that has one."""
        names = dict(self.label_map.names)
        if self.masks[0].kind == "drawn":
            return [_as_stored(mask) for mask in self.masks], names
        if any(code >= COLOUR for code in names):
            codes = [_by_colour(mask, names) for mask in self.masks]
            names.setdefault(COLOUR, BACKGROUND_NAME)
        else:
            self._check_colours_are_ids()
            codes = self._by_id(names)
        self.present_codes = [
            {code for value in mask.solid if (code := table[value]) >= 0} - self.ignored
            for mask, table in zip(self.masks, codes, strict=True)
        ]
        self.codes: set[int] = set().union(*self.present_codes)
        names = self._complete(names)
        void = self.ignored | {code for table in codes for code in table.values() if code < 0}
        return codes, names | dict.fromkeys(void | (_WHITES - names.keys()), VOID_NAME)

    def _check_colours_are_ids(self) -> None:
        """RGB masks may store ids as greys or in one channel. Other colours need a table."""
        counts = Counter(c for mask in self.masks if mask.kind == "colours" for c in mask.solid)
        painted = counts.keys() - self.ignored
        channels_used = sum(map(any, zip(*map(channels, painted), strict=True)))
        if channels_used > 1 and not all(map(_is_grey, painted)):
            message = (
                f"{self.where}: the masks are in {len(counts):,} colours, and no table says which "
                f"class each is. Fill in the names and save this as {CONFIG_FILE} with the data:"
                "\ncolours:"
            )
            for code, _ in counts.most_common(40):
                name = BACKGROUND_NAME if code == COLOUR else ""
                message += f'\n  "{format_code(code)}": {name:<10}  # {channels(code)}'
            raise ForesegError(message)

    def _by_id(self, names: dict[int, str]) -> list[Codes]:
        """Codes for a label map of ids."""
        indexed = [mask for mask in self.masks if mask.kind == "palette"]
        palette_holds_ids = _palette_holds_ids(indexed, names)
        pairs = {pair for mask in indexed for pair in zip(mask.values, mask.colours, strict=True)}
        colour_counts = Counter(value for value, _ in pairs)
        varying = sorted(value for value, count in colour_counts.items() if count > 1)
        if varying and not palette_holds_ids:
            self.findings.warnings.append(
                f"the masks' palettes disagree on the colour of id {some(varying)}. The ids "
                "are read, not the colours. If each image was numbered on its own, that is wrong: "
                f"look at the overlays, and name the `colours` in {CONFIG_FILE}."
            )

        def codes(mask: MaskStats) -> Codes:
            if mask.kind == "colours":
                return {v: v if v in self.ignored else max(channels(v)) for v in mask.values}
            if mask.kind == "palette" and palette_holds_ids:
                return {v: code & 255 for v, code in zip(mask.values, mask.colours, strict=True)}
            return _as_stored(mask)

        return [codes(mask) for mask in self.masks]

    def _complete(self, names: dict[int, str]) -> dict[int, str]:
        """Complete a missing or ambiguous label map from the codes that occur in the masks."""
        classes = distinct(filter(is_foreground, names.values()))
        nonzero = self.codes - {0, COLOUR}
        if self.label_map.positional or not names:
            self._check_not_spread(classes or self.given_names)
        if classes or self.given_names:  # unnamed greys may be anti-aliasing, which is tested later
            nonzero -= set(range(32, 255)) - names.keys()
        is_binary = nonzero and nonzero <= _WHITES | {_ON}
        if is_binary and (declared := self._black_is_a_class(names)):
            return declared | dict.fromkeys(nonzero, declared[max(declared)])
        if is_binary and nonzero.isdisjoint(names):
            name = self._only_class(classes)
            self.findings.assumptions.append(
                f"The masks are binary: 0 is background and 255 (white) is {name!r}."
            )
            self._check_not_inverted(name)
            return {0: BACKGROUND_NAME} | dict.fromkeys(nonzero, name)
        if not names:
            names = self._from_given_names()
        elif self.label_map.positional and is_foreground(names[0]):
            names = self._number_list(list(names.values()))
        elif 0 in self.codes and 0 not in names:
            self.findings.assumptions.append(
                f"{self.label_map.source} does not name 0, so it is taken as background."
            )
            names = {0: BACKGROUND_NAME} | names
        self._check_white(names)
        return names | ({_ON: self._only_class(classes)} if _ON in self.codes else {})

    def _check_not_spread(self, classes: list[str]) -> None:
        """Ids that were spread over the greys to be seen, as 0, 128 and 255, need numbering."""
        greys = sorted(self.codes - {0})
        if 1 < len(classes) == len(greys) < 31 < greys[0] and greys[-1] <= 255:
            raise question(
                f"{self.where}: the masks hold {some(greys, 12)}, and nothing says which is which.",
                {
                    "if the classes go from dark to bright; otherwise swap the names": {
                        "classes": {0: BACKGROUND_NAME} | dict(zip(greys, classes, strict=True))
                    }
                },
            )

    def _check_not_inverted(self, name: str) -> None:
        counts = [pair for m in self.masks for pair in zip(m.values, m.counts, strict=True)]
        black = sum(count for value, count in counts if value in (0, COLOUR))
        is_indexed = any(mask.kind == "palette" for mask in self.masks)
        if not is_indexed and 0 < (share := black / sum(count for _, count in counts)) < 0.25:
            self.findings.warnings.append(
                f"{name!r} covers {1 - share:.0%} of the pixels. If it is the black part of the "
                f"masks, put `classes: {json.dumps({0: name, 255: BACKGROUND_NAME})}` in "
                f"{CONFIG_FILE}."
            )

    def _black_is_a_class(self, names: dict[int, str]) -> dict[int, str] | None:
        """The names of off and on in binary masks, if the list gives 0 to a class."""
        ids = {code: name for code, name in names.items() if code < COLOUR}
        if not is_foreground(ids.get(0, BACKGROUND_NAME)) or len(ids) > 2 or COLOUR in names:
            return None
        if self.label_map.positional and all(map(is_foreground, ids.values())):
            return None  # names alone, which say nothing of values
        if len(ids) == 2 and not self.label_map.positional:
            return ids
        raise question(
            f"{self.label_map.source}: gives 0 to {ids[0]!r}, and the masks are black and white.",
            {
                f"{ids[0]} is {shade}": {"classes": {code: ids[0], 255 - code: BACKGROUND_NAME}}
                for shade, code in [("white", 255), ("black", 0)]
            },
        )

    def _only_class(self, classes: list[str]) -> str:
        wanted = set(map(class_key, self.given_names))
        matching = [name for name in classes if class_key(name) in wanted]
        chosen = matching or classes or self.given_names
        if len(chosen) == 1:
            return chosen[0]
        raise ForesegError(
            f"{self.where}: the masks are binary (0 and 255, 1-bit or JPEG), and "
            + (f"the class could be any of {some(chosen)}" if chosen else "their class has no name")
            + ". Give the one name with --classes, or alone in a classes.txt in the data's folder."
        )

    def _from_given_names(self) -> dict[int, str]:
        ids = sorted(self.codes - _WHITES - {_ON})
        if max(ids, default=0) not in (0, len(self.given_names)):
            raise ForesegError(
                f"{self.where}: the masks hold the ids {some(ids, 12)}, and nothing names them. "
                "Put a classes.txt in the data's folder, with one name a line from id 0, or point "
                f"to a list of another name with `class_list` in {CONFIG_FILE}. Give a Python data "
                "set a `classes` attribute."
            )
        names = dict(enumerate([BACKGROUND_NAME, *self.given_names]))
        pairs = some((f"{code} is {name!r}" for code, name in names.items()), 12)
        self.findings.assumptions.append(f"The data names no classes, so {pairs}.")
        return names

    def _number_list(self, listed: list[str]) -> dict[int, str]:
        """A list that does not start with the background counts either from 0 or from 1."""
        source, count = self.label_map.source, len(listed)
        if count == 1 or (count in self.codes and 0 not in self.codes):
            self.findings.assumptions.append(
                f"{source} lists no background, so 0 is taken as background and 1 as {listed[0]!r}."
            )
            return dict(enumerate([BACKGROUND_NAME, *listed]))
        if {0, count - 1} <= self.codes and count not in self.codes:
            if all(map(is_foreground, listed)):
                self.findings.assumptions.append(
                    f"{source} lists no background: 0 is read as {listed[0]!r}, and a background "
                    "class without pixels is added."
                )
            return dict(enumerate(listed))
        raise ForesegError(
            f"{source}: starts with {listed[0]!r} and has {count} names, while the masks hold the "
            f"ids {some(sorted(self.codes), 12)}, so it is unclear whether it counts from 0 or 1. "
            f"Make `background` its first line, or number the lines, as in `0 {listed[0]}`."
        )

    def _check_white(self, names: dict[int, str]) -> None:
        """With one class, 255 is void only if it is seen next to that class."""
        ids = {code for code, name in names.items() if is_foreground(name) and code < COLOUR}
        white = [mask for mask in self.present_codes if 255 in mask and 255 not in names]
        if len(ids) == 1 and white and not any(mask & ids for mask in white):
            [code] = ids
            raise ForesegError(
                f"{self.where}: some masks hold {code} and {len(white):,} others hold 255, which "
                f"may be {names[code]!r} too, or void. Save them all one way, or if 255 is void, "
                f"put `ignore: [255]` in {CONFIG_FILE}."
            )

"""Turning a reader's entries into checked samples whose masks hold class indices."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from foreseg.data.classes import ignored_codes, number_classes
from foreseg.data.config import CONFIG_FILE, DataConfig
from foreseg.data.conversion import Conversion
from foreseg.data.converting import read_converted
from foreseg.data.edges import is_antialiased
from foreseg.data.findings import Findings, counted, some
from foreseg.data.images import stored_image
from foreseg.data.label_mapping import CodeAssigner, Codes
from foreseg.data.listing import Entry
from foreseg.data.mask_stats import MaskStats, StatsCache, measure_mask
from foreseg.data.masks import ANTIALIASED, RESIZED
from foreseg.data.names import VOID_NAME, format_code, is_foreground
from foreseg.data.raster import StoredImage, both_valid, strips
from foreseg.data.resizing import Size
from foreseg.data.sample import BACKGROUND, IGNORE, Mask, Sample
from foreseg.errors import ForesegError
from foreseg.runtime.cache import digest
from foreseg.runtime.console import track
from foreseg.runtime.grouping import grouped
from foreseg.runtime.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")

_UNKNOWN_VALUE = IGNORE - 1
_UNCHANGED = Conversion()


@dataclass(frozen=True, slots=True)
class CheckedSample:
    sample: Sample
    split: str
    pixels: dict[int, int]
    """By class index, `IGNORE` included."""
    notes: dict[str, float]
    is_empty: bool
    """Whether nothing at all was drawn."""


@dataclass(frozen=True, slots=True)
class _Mapped:
    entry: Entry
    stats: MaskStats
    codes: Codes
    names: dict[int, str]


@dataclass(frozen=True)
class Labeller:
    config: DataConfig
    given_names: Sequence[str]
    source: str
    cache: StatsCache
    findings: Findings

    def label(self, entries: list[Entry]) -> tuple[tuple[str, ...], list[CheckedSample]]:
        """The classes, and the entries that have no problem, in name order."""
        measured = track(self._map(self._measure, entries), "Checking images", len(entries))
        by_label_map = grouped(measured, lambda pair: pair[0].label_map)
        listed = [name for label_map in by_label_map for _, name in label_map.names]
        ignored = set(ignored_codes(self.config, [*listed, *self.given_names]).values())
        given = list(filter(is_foreground, self.given_names))
        names, mapped = [], []
        for label_map, group in by_label_map.items():
            masks = [stats for _, stats in group]
            assigner = CodeAssigner(label_map, masks, given, ignored, self.source, self.findings)
            with self.findings.collecting():
                codes, code_names = assigner.assign()
                names += [name for code, name in label_map.names if code not in ignored]
                names += code_names.values()
                for (entry, stats), own in zip(group, codes, strict=True):
                    mapped.append(_Mapped(entry, stats, own, code_names))
        if not mapped:
            return (), []
        classes, indices = number_classes(names, self.config, self.findings)
        results = self._map(partial(self._check, indices), mapped)
        checked = [item for _, item in track(results, "Checking labels", len(mapped))]
        return classes, sorted(checked, key=lambda item: item.sample.name)

    def _map(self, work: Callable[[T], R], items: list[T]) -> Iterator[tuple[T, R]]:
        """Run `work` on threads. Items that fail are recorded as problems and left out."""

        def attempt(batch: list[T]) -> tuple[list[tuple[T, R]], list[str]]:
            done, findings = [], Findings()
            for item in batch:
                with findings.collecting():
                    done.append((item, work(item)))
            return done, findings.problems

        size = 1 + min(31, len(items) // 100)  # a thread handover costs more than a cache hit
        batches = (items[start : start + size] for start in range(0, len(items), size))
        for done, problems in map_ahead(attempt, batches):
            self.findings.problems.extend(problems)
            yield from done

    def _measure(self, entry: Entry) -> MaskStats:
        exact = self.config.exact_edges
        return MaskStats(*self.cache.get(entry, exact, partial(measure_mask, entry, exact)))

    def _check(self, indices: dict[str, int], mapped: _Mapped) -> CheckedSample:
        entry, stats = mapped.entry, mapped.stats
        size = stats.height, stats.width
        known = {
            value: indices[mapped.names[code]]
            for value in stats.solid
            if (code := mapped.codes[value]) in mapped.names
        }
        counts = dict(zip(stats.values, stats.counts, strict=True))
        notes = dict(stats.notes)
        if blended := sum(count for value, count in counts.items() if value not in known):
            self._check_antialiasing(mapped, sorted(known))
            notes[ANTIALIASED] = blended / sum(stats.counts)
        elif stats.ambiguous:
            raise _smoothing_error(entry)
        table = {value: known.get(value, IGNORE) for value in stats.values}
        pixels: Counter[int] = Counter()
        for value, count in counts.items():
            pixels[table[value]] += count
        pixels += Counter({IGNORE: stats.no_data})  # which also drops the classes with none
        if RESIZED in notes and max(pixels) > BACKGROUND:
            raise ForesegError(f"{entry.where}: is not the size of its image. Export it again.")
        stored = stored_image(entry.image, stats.is_deep, stats.band_count)
        sample = Sample(
            name=entry.name,
            read_image=partial(read_converted, stored, _UNCHANGED),
            read_mask=partial(
                _read_mask, entry, size, table, stored if stats.image_has_gaps else None
            ),
            present=frozenset(pixels) - {BACKGROUND, IGNORE},
            image_digest=stats.image_digest,
            mask_digest=digest(stats.values_digest, list(table.items())),
            stored=stored,
        )
        is_empty = list(table.values()) == [BACKGROUND]
        return CheckedSample(sample, entry.split, dict(pixels), notes, is_empty)

    def _check_antialiasing(self, mapped: _Mapped, labels: list[int]) -> None:
        """Refuse values without a class, unless they are what anti-aliasing leaves."""
        entry, stats = mapped.entry, mapped.stats

        def test_edges() -> bool:
            return is_antialiased(entry.read_labels((stats.height, stats.width)).values, labels)

        counts = zip(stats.values, stats.counts, strict=True)
        others = [(count, mapped.codes[value]) for value, count in counts if value not in labels]
        unnamed = [(count, code) for count, code in others if code not in mapped.names]
        # Every id lies between a class and 255, so with void only detected ramps count as blends.
        has_void = VOID_NAME in (mapped.names[mapped.codes[value]] for value in labels)
        is_testable = stats.solid != stats.values or not has_void
        may_be_border = len(others) == 1 and not unnamed  # a thin class, drawn on purpose
        may_be_blends = stats.kind in ("ids", "colours") and not (stats.ambiguous or may_be_border)
        if is_testable and may_be_blends and self.cache.get(entry, labels, test_edges):
            return
        if stats.ambiguous or not unnamed:
            raise _smoothing_error(entry)
        unnamed.sort(reverse=True)
        found = (f"{format_code(code)} ({counted(count, 'pixel')})" for count, code in unnamed)
        raise ForesegError(
            f"{entry.where}: holds {some(found, 5)}, which "
            f"{entry.label_map.source or 'the class list'} does not name. "
            + (
                "If these are blends along edges, they are more than a thin rim: export the mask "
                "without anti-aliasing."
                if len(unnamed) > 5
                else f"Name each there, correct the mask, or `ignore` them in {CONFIG_FILE}."
            )
        )


def _smoothing_error(entry: Entry) -> ForesegError:
    return ForesegError(
        f"{entry.where}: its edges look smoothed: pixels between two classes carry the ids of "
        "others. Export or resize it again by nearest neighbour. If the thin bands are real "
        f"labels, put `exact_edges: true` in {CONFIG_FILE}."
    )


def _read_mask(entry: Entry, size: Size, table: dict[int, int], gaps: StoredImage | None) -> Mask:
    """`table` maps the stored values, in ascending order, to class indices.

    `gaps` is the image, if some of its pixels hold no data.
    """
    raw = entry.read_labels(size)
    values, valid = raw.values, both_valid(raw.valid, gaps.read().valid if gaps else None)
    stored, indices = np.array(list(table)), np.array(list(table.values()), np.int16)
    if values.dtype == np.uint8 and stored[0] >= 0 and stored[-1] <= 255:
        lookup = np.full(256, _UNKNOWN_VALUE, np.int16)
        lookup[stored] = indices
        mask = lookup[values]  # `take` would copy them at 8 bytes each
    else:
        mask = np.empty(size, np.int16)
        for rows in strips(size):
            found = np.searchsorted(stored[:-1], values[rows])
            mask[rows] = np.where(stored[found] == values[rows], indices[found], _UNKNOWN_VALUE)
    if valid is not None:
        mask[~valid] = IGNORE
    if mask.min() == _UNKNOWN_VALUE:
        raise ForesegError(f"{entry.where}: has changed since it was checked. Start again.")
    return mask

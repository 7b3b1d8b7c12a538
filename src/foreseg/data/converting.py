"""Choosing the conversion of a set of images, and giving it to their samples."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from foreseg.data.config import CONFIG_FILE
from foreseg.data.conversion import BandChoice, Conversion, Declared, ValueRange, is_picture
from foreseg.data.findings import Findings, some
from foreseg.data.levels import Levels, find_misfit, find_range
from foreseg.data.raster import Raster, StoredImage, usual_colours
from foreseg.data.sample import RgbImage, Sample, Split
from foreseg.errors import ForesegError
from foreseg.runtime.console import log
from foreseg.runtime.grouping import spaced
from foreseg.runtime.threads import map_ahead

_MEASURED_IMAGES = 64
_PHOTOS = {(1, False), (3, False)}
"""The band counts, and whether they are deep, of images that need no conversion."""


def choose_conversion(
    images: Iterable[StoredImage | None], model: Conversion, declared: Declared, findings: Findings
) -> Conversion:
    """What is `declared`, or else what the `model` has, or else what the `images` suggest."""
    stored = [image for image in images if image]
    conversion = model
    with findings.collecting():
        conversion = _with_bands(stored, model, declared, findings)
        if deep := [image for image in stored if image.is_deep]:
            conversion = _with_range(deep, conversion, declared, findings)
        if conversion.value_range and len(deep) < len(stored):
            findings.warnings.append(
                f"8-bit images are read as they are ({len(stored) - len(deep):,} here). They "
                "should look like the deep ones do in the overlays of `foreseg check`."
            )
    if text := str(conversion):
        findings.assumptions.append(f"{text[0].upper()}{text[1:]}.")
    return conversion


def _with_bands(
    images: Sequence[StoredImage], model: Conversion, declared: Declared, findings: Findings
) -> Conversion:
    kinds = {(image.band_count, image.is_deep): image for image in reversed(images)}
    unusual = sorted(kinds.keys() - (() if declared.bands else _PHOTOS), reverse=True)
    if not (examples := [kinds[kind].read() for kind in unusual]):
        return model
    first, choice = examples[0], model.bands
    if declared.bands:
        choice = declared_bands(declared.bands, first)
    elif not choice:
        found = BandChoice(
            read=model.bands_of(first), count=first.band_count, is_deep=first.is_deep
        )
        if found.read != usual_colours(found.count) or not _is_photo(first):
            choice = found
        elif first.is_file:
            findings.assumptions.append(
                f"By default, {found}. `bands` in {CONFIG_FILE} chooses others."
            )
    conversion = model.model_copy(update={"bands": choice})
    for raster in examples:
        conversion.bands_of(raster)  # refuses those that lack the bands
    return conversion


def declared_bands(bands: tuple[int, ...], like: Raster) -> BandChoice:
    if max(bands) > like.band_count:
        raise ForesegError(
            f"{like.where}: has no band {max(bands)}, which `bands` in {CONFIG_FILE} names. Its "
            f"bands are 1 to {like.band_count}."
        )
    return BandChoice(read=bands, count=like.band_count, is_deep=like.is_deep, is_declared=True)


def _is_photo(raster: Raster) -> bool:
    """Whether it has 8 bits, or is a tensor that was made of such an image."""
    return not raster.is_deep or (not raster.is_file and is_picture(raster))


def _with_range(
    images: Sequence[StoredImage], model: Conversion, declared: Declared, findings: Findings
) -> Conversion:
    example = images[0].read()
    if declared.value_range:
        given = ValueRange.like(example, declared.value_range)
        return model.model_copy(update={"value_range": given})
    chosen = spaced(images, _MEASURED_IMAGES)
    if model.value_range or model.version_1:
        _check_fit(chosen, model, findings, may_refuse=not model.version_1)
        return model

    def measure(image: StoredImage) -> Levels | None:
        raster = image.read()
        is_alike = (raster.pixels.dtype.kind == "f") == (example.pixels.dtype.kind == "f")
        return model.levels(raster) if is_alike and not _is_photo(raster) else None

    if not (levels := [each for each in map_ahead(measure, chosen) if each is not None]):
        return model
    found = ValueRange.like(example, find_range(levels, example.pixels.dtype))
    conversion = model.model_copy(update={"value_range": found})
    _check_fit(chosen, conversion, findings, may_refuse=False)
    return conversion


def _check_fit(
    images: Sequence[StoredImage], conversion: Conversion, findings: Findings, may_refuse: bool
) -> None:
    """Refuse images most of which the range would ruin, and warn if it harms some."""

    def measure(image: StoredImage) -> tuple[str, Levels, ValueRange]:
        raster = image.read()
        used = conversion.range_of(raster)
        assert used
        return str(raster.where), conversion.levels(raster), used

    measured = list(map_ahead(measure, images))
    misfits = {name: find_misfit(levels, used.ends) for name, levels, used in measured}
    if not (harmed := [item for item in measured if misfits[item[0]]]):
        return
    used, counts = harmed[0][2], Counter(misfits.values())
    own = find_range([levels for _, levels, _ in harmed], np.dtype(used.dtype or "u2"))
    fault = f"{some(name for name, _, _ in harmed)}: {misfit_text(own, used)}"
    if may_refuse and (2 * counts["outside"] > len(measured) or counts["flat"] == len(measured)):
        raise ForesegError(
            f"{fault} If these come from another camera, put `value_range: "
            f"[{format_ends(own, ', ')}]` in {CONFIG_FILE} in the data's folder. If not, put "
            f"`value_range: [{format_ends(used.ends, ', ')}]` there."
        )
    way_out = (
        "A model of format version 1 keeps its range: train it again to get another."
        if conversion.version_1
        else f"`value_range` in {CONFIG_FILE} gives another range."
    )
    findings.warnings.append(f"{fault} They lose much of their contrast. {way_out}")


def format_ends(ends: tuple[float, float], between: str) -> str:
    return between.join(f"{value:.12g}" for value in ends)


def misfit_text(own: tuple[float, float], used: ValueRange) -> str:
    return f"the values suggest a range of {format_ends(own, ' to ')}, but {used}."


def converted(sample: Sample, conversion: Conversion) -> Sample:
    if not (stored := sample.stored):
        return sample
    changes = conversion.changes(stored.band_count, stored.is_deep)
    if not (changes or stored.is_deep or sample.conversion):
        return sample
    read = partial(read_converted, stored, conversion)
    return replace(sample, read_image=read, conversion=conversion if changes else None)


def read_converted(stored: StoredImage, conversion: Conversion) -> RgbImage:
    return conversion.apply(stored.read())


def converted_split(split: Split, model: Conversion) -> Split:
    """`split` as a model with this conversion reads it."""
    findings = Findings()
    conversion = choose_conversion(
        (s.stored for s in split.samples), model, split.declared, findings
    )
    for level, message in findings.messages():
        log.log(level, message)
    findings.raise_problems(split.source)
    samples = tuple(converted(sample, conversion) for sample in split.samples)
    return replace(split, samples=samples, conversion=conversion)

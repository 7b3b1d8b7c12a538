"""How a raster becomes the 8-bit RGB that a network reads. A model keeps its conversion."""

from typing import Annotated, Any, Literal, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from foreseg.data.levels import find_range, levels_of
from foreseg.data.raster import Raster, strips
from foreseg.errors import ForesegError


def _one_or_three(bands: tuple[int, ...]) -> tuple[int, ...]:
    if len(bands) not in (1, 3):
        raise ValueError("give one band for grey, or three for red, green and blue")
    return bands


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if not 1e-30 < ends[1] - ends[0] < 1e300:
        raise ValueError("give the value of black, and then the higher one of white")
    return ends


BandNumbers = Annotated[tuple[Annotated[int, Field(ge=1)], ...], AfterValidator(_one_or_three)]
Ends = Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(_rising)]
DeepType = Literal[
    "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64", "float16", "float32", "float64"
]


class Declared(BaseModel):
    """What a user says about their images, which comes before a model's conversion."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    bands: BandNumbers | None = None
    value_range: Ends | None = None


class BandChoice(BaseModel):
    """The bands to `read`, counted from 1, in images that have `count` of them."""

    model_config = ConfigDict(frozen=True)

    read: BandNumbers
    count: int = Field(le=2**16)
    is_deep: bool
    is_declared: bool = False
    """Whether the user chose them. If not, a file's own colour tags come first."""

    @model_validator(mode="after")
    def _exist(self) -> Self:
        if max(self.read) > self.count:
            raise ValueError(f"there is no band {max(self.read)} among {self.count}")
        return self

    def applies_to(self, band_count: int, is_deep: bool) -> bool:
        is_photo = band_count == 3 and not is_deep
        return band_count == self.count and not (is_photo and self.is_deep)

    def __str__(self) -> str:
        if len(self.read) == 1:
            return f"band {self.read[0]} of {self.count} is grey"
        return "bands {}, {} and {} of {} are red, green and blue".format(*self.read, self.count)


class ValueRange(BaseModel):
    """The stored values that become the levels 0 and 255. Values beyond them are clipped."""

    model_config = ConfigDict(frozen=True)

    ends: Ends
    dtype: DeepType | None = None
    """The type of the images in which it was found."""
    white_is_zero: bool = False

    @classmethod
    def like(cls, raster: Raster, ends: tuple[float, float]) -> Self:
        dtype = cast(DeepType, raster.pixels.dtype.name)
        return cls(ends=ends, dtype=dtype, white_is_zero=raster.white_is_zero)

    def __str__(self) -> str:
        black, white = self.ends[::-1] if self.white_is_zero else self.ends
        return f"in {self.dtype or 'deep'} images, {black:.12g} is black and {white:.12g} is white"


class Conversion(BaseModel):
    """8-bit grey and RGB pass unchanged. Without a `value_range`, a deep image gets its own."""

    model_config = ConfigDict(frozen=True)

    bands: BandChoice | None = None
    value_range: ValueRange | None = None
    version_1: bool = False
    """Whether a deep image gets the whole range of its type instead, as in format version 1."""

    def __str__(self) -> str:
        """What it does, in words. It is empty if there is nothing to say."""
        bands = self.bands
        has_choice = bands and (bands.count not in (1, 3) or bands.is_declared)
        parts = [self.value_range, bands if has_choice else None]
        return "; ".join(str(part) for part in parts if part)

    def changes(self, band_count: int, is_deep: bool) -> bool:
        """Whether such an image may come out otherwise than with no bands and no range."""
        has_bands = self.bands and self.bands.applies_to(band_count, is_deep)
        return bool(has_bands or (is_deep and self.value_range))

    def after(self, step: "Conversion") -> "Conversion":
        """What a model keeps after a `step`: all that it had, since its old classes need that."""
        is_outdated = not self.bands or (
            step.bands and step.bands.is_declared and not self.bands.is_declared
        )
        return Conversion(
            bands=step.bands if is_outdated else self.bands,
            value_range=self.value_range or (None if self.version_1 else step.value_range),
            version_1=self.version_1,
        )

    def bands_of(self, raster: Raster) -> tuple[int, ...]:
        choice, count = self.bands, raster.band_count
        if choice and choice.applies_to(count, raster.is_deep):
            if choice.is_declared or not (raster.is_file and raster.colours):
                return choice.read
        elif choice and choice.is_declared and (raster.is_deep or not raster.colours):
            raise ForesegError(
                f"{raster.where}: its number of bands is {count}, but {choice}. Give it the same "
                "bands, or save it as 8-bit RGB."
            )
        if not raster.colours:
            raise ForesegError(
                f"{raster.where}: has {count} bands, and does not say which are red, green and "
                f"blue. Choose three in the folder's foreseg.yaml, as in "
                f"`bands: [{min(count, 3)}, 2, 1]`, or one to read as grey."
            )
        return raster.colours

    def levels(self, raster: Raster) -> NDArray[np.float64]:
        return levels_of(raster, self.bands_of(raster))

    def range_of(self, raster: Raster) -> ValueRange | None:
        """`None` for an 8-bit raster."""
        if not raster.is_deep:
            return None
        known, kind = self.value_range, raster.pixels.dtype.kind
        if known and raster.white_is_zero:
            known = known.model_copy(update={"white_is_zero": True})
        if known and (known.dtype is None or _is_alike(raster.pixels.dtype, np.dtype(known.dtype))):
            return known
        if self.version_1 and not known:
            return self._whole_range(raster)
        if is_picture(raster):
            return ValueRange.like(raster, (0, 1 if kind == "f" else 255))
        if known:
            return known
        if kind == "f" and not raster.is_file:
            return self._whole_range(raster)  # which refuses it
        return ValueRange.like(raster, find_range([self.levels(raster)], raster.pixels.dtype))

    def apply(self, raster: Raster) -> NDArray[np.uint8]:
        """(height, width, 3). Pixels without data are black in a deep image."""
        bands, found, pixels = self.bands_of(raster), self.range_of(raster), raster.pixels
        if not found and bands == (1, 2, 3):
            return np.ascontiguousarray(pixels[..., :3])
        indices = [band - 1 for band in bands]
        rgb = np.empty((*pixels.shape[:2], 3), np.uint8)
        is_cut = self.version_1 and not self.value_range and raster.is_file and len(bands) == 3
        for rows in strips(pixels.shape):
            strip = pixels[rows][..., indices]
            if is_cut and strip.dtype == np.uint16:  # Pillow kept the high byte
                rgb[rows] = strip >> 8
            else:
                rgb[rows] = _stretch(strip, found) if found else strip
        if found and raster.valid is not None:
            rgb *= raster.valid[..., None]
        return rgb

    def _whole_range(self, raster: Raster) -> ValueRange:
        pixels = raster.pixels[..., [band - 1 for band in self.bands_of(raster)]]
        if raster.is_file and raster.valid is not None:
            pixels = pixels[raster.valid]
        low, high = (pixels.min(), pixels.max()) if pixels.size else (0, 0)
        if pixels.dtype.kind == "f":
            white = 1
        else:
            white = 65535 if high > 255 or pixels.dtype == np.uint16 else 255
        if not 0 <= low <= high <= white * 1.001:
            raise ForesegError(
                f"{raster.where}: its {pixels.dtype} values run from {low:g} to {high:g}, outside "
                f"0 to {white}. Give it without normalisation, or give its `value_range`."
            )
        return ValueRange(ends=(0, white))


def is_picture(raster: Raster) -> bool:
    """Whether it may be an 8-bit picture in a wider type: floats in 0..1, or integers in 0..255."""
    pixels = raster.pixels
    if pixels.dtype.kind == "f":
        return bool(pixels.min() >= 0 and pixels.max() <= 1.001)
    return pixels.itemsize != 2 and bool(pixels.min() >= 0 and pixels.max() <= 255)


def _is_alike(first: np.dtype[Any], second: np.dtype[Any]) -> bool:
    return first == second or first.kind == second.kind == "f"


def _stretch(values: NDArray[Any], found: ValueRange) -> NDArray[np.float32]:
    low, high = found.ends
    with np.errstate(over="ignore"):
        scaled = ((values.astype(np.float64) - low) * (255 / (high - low))).astype(np.float32)
    if found.white_is_zero:
        scaled = 255 - scaled
    return np.rint(np.fmin(np.fmax(scaled, 0), 255))  # `fmax` turns NaN into 0

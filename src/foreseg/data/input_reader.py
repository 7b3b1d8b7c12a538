"""Reading the images to predict on, by a model's conversion."""

from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from foreseg.data.conversion import Conversion, Declared, ValueRange, is_picture
from foreseg.data.converting import format_ends, misfit_text
from foreseg.data.documents import validated
from foreseg.data.images import Room, as_raster, read_raster
from foreseg.data.inputs import Images
from foreseg.data.levels import find_misfit, find_range
from foreseg.data.raster import Raster, Valid
from foreseg.data.readers.folder import declared_in
from foreseg.data.sample import RgbImage
from foreseg.errors import ForesegError
from foreseg.runtime.console import log

T = TypeVar("T", bound=np.generic)
RangeOption: TypeAlias = tuple[float, float] | str | None
"""The values of black and of white: `(0, 4095)`, or as on the command line, "0,4095"."""


class InputReader:
    """Converts images for a model. It refuses one that this would ruin, and warns of harm once."""

    def __init__(self, conversion: Conversion, room: Room) -> None:
        self.conversion, self._room = conversion, room
        self._is_declared = False
        self._warned: set[str] = set()

    def given(self, value_range: RangeOption, images: Images) -> "InputReader":
        """A reader that obeys `value_range`, or else the foreseg.yaml with the `images`."""
        declared = declared_in(Path(images)) if isinstance(images, str | Path) else Declared()
        if value_range is not None:
            ends = value_range.split(",") if isinstance(value_range, str) else value_range
            declared = validated(Declared, {"value_range": ends}, "The option")
        if not declared.value_range:
            return self
        known = self.conversion.value_range
        given = ValueRange(
            ends=declared.value_range, white_is_zero=bool(known and known.white_is_zero)
        )
        reader = InputReader(self.conversion.model_copy(update={"value_range": given}), self._room)
        reader._is_declared, reader._warned = True, self._warned
        return reader

    def read(self, image: Any, where: object = "The image") -> tuple[RgbImage, Valid | None]:
        if isinstance(image, str | Path):
            raster = read_raster(Path(image), self._room)
        else:
            bands = self.conversion.bands
            raster = as_raster(image, where, bands.count if bands else 0)
        if not self._is_declared:
            self._check(raster)
        return self.conversion.apply(raster), raster.valid

    def _check(self, raster: Raster) -> None:
        conversion, where = self.conversion, raster.where
        known, bands = conversion.value_range, conversion.bands
        used = conversion.range_of(raster)
        is_known = known and used and known.ends == used.ends
        lacks_bands = bands and not bands.applies_to(raster.band_count, raster.is_deep)
        if (known and not is_known) or (bands and bands.is_declared and lacks_bands):
            conversion.bands_of(raster)  # which may refuse it
            self._warn("photo", f"{where} is read as a plain photo. For this model, {conversion}.")
        elif used and (known or conversion.version_1):
            levels = conversion.levels(raster)
            if misfit := find_misfit(levels, used.ends):
                own = find_range([levels], raster.pixels.dtype)
                text = (
                    f"{where}: {misfit_text(own, used)} If it comes from another camera, give "
                    f"that camera's range, as in --value-range {format_ends(own, ',')}."
                )
                if misfit == "outside":
                    ends = format_ends(used.ends, ",")
                    raise ForesegError(f"{text} If not, give --value-range {ends}.")
                if known or not is_picture(raster):
                    self._warn(misfit, text)
        elif used and not is_picture(raster):
            self._warn(
                "own",
                "The model was trained on 8-bit images, so each deep one is read by its own "
                f"range, as in {where}: {used}. --value-range gives one range for all.",
            )

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(text)


def blanked(values: NDArray[T], valid: Valid | None) -> NDArray[T]:
    """A predicted mask or confidence map, with 0 where the image holds no data."""
    return values if valid is None else np.where(valid, values, values.dtype.type(0))

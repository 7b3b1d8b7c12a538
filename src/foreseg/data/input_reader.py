"""Reading the images to predict on, by a model's conversion."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from foreseg.data.conversion import Conversion, Declared, ValueRange, is_picture
from foreseg.data.converting import declared_bands, format_ends, misfit_text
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


@dataclass(frozen=True)
class InputReader:
    """Converts images for a model. It refuses one that this would ruin, and warns of harm once."""

    model: Conversion
    room: Room
    declared: Declared = field(default_factory=Declared)
    warned: set[str] = field(default_factory=set)

    def given(self, value_range: RangeOption, images: Images) -> "InputReader":
        """A reader that obeys `value_range`, and the foreseg.yaml with the `images`."""
        declared = declared_in(Path(images)) if isinstance(images, str | Path) else Declared()
        if value_range is not None:
            ends = value_range.split(",") if isinstance(value_range, str) else value_range
            try:
                declared = Declared.model_validate({"bands": declared.bands, "value_range": ends})
            except ValidationError as error:
                raise ForesegError(
                    f"The value range {value_range!r} is not the value of black and then the "
                    "higher one of white, such as 0,4095."
                ) from error
        return replace(self, declared=declared)

    def read(self, image: Any, where: object = "The image") -> tuple[RgbImage, Valid | None]:
        if isinstance(image, str | Path):
            raster = read_raster(Path(image), self.room)
        else:
            raster = as_raster(image, where, self.model.bands.count if self.model.bands else 0)
        conversion, known = self.model, self.model.value_range
        if self.declared.bands and (raster.is_deep or raster.band_count not in (1, 3)):
            bands = declared_bands(self.declared.bands, raster)
            conversion = conversion.model_copy(update={"bands": bands})
        if ends := self.declared.value_range:
            given = ValueRange(ends=ends, white_is_zero=bool(known and known.white_is_zero))
            conversion = conversion.model_copy(update={"value_range": given})
        else:
            self._check(raster, conversion)
        return conversion.apply(raster), raster.valid

    def _check(self, raster: Raster, conversion: Conversion) -> None:
        where = raster.where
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
        if kind not in self.warned:
            self.warned.add(kind)
            log.warning(text)


def blanked(values: NDArray[T], valid: Valid | None) -> NDArray[T]:
    """A predicted mask or confidence map, with 0 where the image holds no data."""
    return values if valid is None else np.where(valid, values, values.dtype.type(0))

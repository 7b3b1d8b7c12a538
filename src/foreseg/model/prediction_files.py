"""Writing predictions as files: masks, overlays and confidence maps."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from foreseg.data import RgbImage, class_key, find_images
from foreseg.data.input_reader import InputReader, blanked
from foreseg.data.inputs import ImageInput, Images, find_input_images, unpack
from foreseg.data.mask_files import encode, encode_mask
from foreseg.data.raster import Valid
from foreseg.data.resizing import resize_image, resize_map, within
from foreseg.data.tiff import Place
from foreseg.drawing.legends import with_legend
from foreseg.drawing.overlays import overlay
from foreseg.engine.inference import AS_TRAINED, Prediction, Predictor, shard_groups
from foreseg.engine.tiling import InferencePlan, InferenceScale
from foreseg.errors import ForesegError
from foreseg.model.folder import Model
from foreseg.runtime import distributed
from foreseg.runtime.console import log, track
from foreseg.runtime.outputs import Outputs

GEOTIFF = "geotiff"
LONGEST_OVERLAY = 60_000
"""A JPEG's sides end at 65,500 pixels, and the legend needs some."""


def write_predictions(
    model: Model,
    images: Images,
    out: Path,
    view: InferenceScale,
    reader: InputReader,
    *,
    overlays: bool,
    confidence: bool,
    overwrite: bool,
) -> list[Path]:
    """Write every readable image's files, then raise for the others. Returns the masks' paths."""
    jobs = _jobs(images, out, overlays, confidence)
    distributed.on_rank_zero(lambda: _check_collisions(jobs))
    outputs = Outputs(model.folder, *(job.image for job in jobs), overwrite=overwrite)
    distributed.on_rank_zero(lambda: outputs.check(*(path for job in jobs for path in job.files)))
    predictor, local = model.predictor, shard_groups(jobs)
    failed: list[str] = []
    much_shrunk: list[str] = []
    valid: dict[Path, Valid | None] = {}

    def read(job: _Job) -> RgbImage | None:
        try:
            rgb, valid[job.mask] = reader.read(job.image, job.name)
            plan = _plan(job, rgb, predictor, view)
        except ForesegError as error:
            failed.append(str(error))
            return None
        if view == AS_TRAINED and _is_much_shrunk(plan):
            much_shrunk.append(job.name)
        return rgb

    def save(job: _Job, prediction: Prediction) -> None:
        _save(job, prediction, valid.pop(job.mask), model.classes, reader, outputs)

    saved = predictor.each(local, read, save, view, confidence)
    written = sum(1 for _ in track(saved, "Predicting", len(local)))
    log.info(f"Wrote {sum(distributed.gather(written))} masks to {out}.")
    if any(job.geotiff for job in jobs):
        log.info(f"The masks of GeoTIFFs are also in {out / GEOTIFF}, with their place on the map.")
    if shrunk := _from_all_ranks(much_shrunk):
        log.warning(
            f"Each image was seen as one scene, which shrinks {shrunk[0]} a lot. If it is a mosaic "
            "or a panorama, give the size of one scene in it, such as --tile 1024x768."
        )
    if errors := _from_all_ranks(failed):
        heading = f"{len(errors)} of {len(jobs)} images have no mask:"
        raise ForesegError("\n".join([heading, *errors]))
    return [job.mask for job in jobs]


def _from_all_ranks(texts: list[str]) -> list[str]:
    return sorted(chain.from_iterable(distributed.gather(texts)))


class _Job(NamedTuple):
    """One image, and the files to write for it."""

    name: str
    image: ImageInput
    mask: Path
    overlay: Path | None
    confidence: Path | None
    place: Place | None
    geotiff: Path | None

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.mask, self.overlay, self.confidence, self.geotiff) if path]


def _plan(job: _Job, rgb: RgbImage, predictor: Predictor, view: InferenceScale) -> InferencePlan:
    try:
        return predictor.plan(rgb.shape[:2], view)
    except ForesegError as error:
        raise ForesegError(f"{job.name}: {error}") from error


def _save(
    job: _Job,
    prediction: Prediction,
    valid: Valid | None,
    classes: list[str],
    reader: InputReader,
    outputs: Outputs,
) -> None:
    mask = blanked(prediction.mask, valid)
    outputs.write(job.mask, encode_mask(mask, len(classes)))
    if job.place and job.geotiff:
        outputs.write(job.geotiff, job.place.encode(mask, len(classes), valid))
    if job.confidence and prediction.confidence is not None:
        levels = Image.fromarray(blanked(prediction.confidence, valid))
        outputs.write(job.confidence, encode(levels, "PNG", compress_level=1))
    if job.overlay:
        size = within(mask.shape, LONGEST_OVERLAY)
        mask = resize_map(mask, size)
        tinted = overlay(resize_image(reader.read(job.image, job.name)[0], size), mask)
        outputs.write(job.overlay, encode(with_legend(tinted, mask, classes), "JPEG", quality=90))


def _is_much_shrunk(plan: InferencePlan) -> bool:
    """Whether an image is larger or longer than most photos, and loses much of its detail."""
    pixels = math.prod(plan.size)
    is_unusual = pixels > 30e6 or max(plan.size) > 3 * min(plan.size)
    return is_unusual and pixels > 16 * math.prod(plan.resized)


def _jobs(images: Images, out: Path, overlays: bool, confidence: bool) -> list[_Job]:
    def job(name: str, image: ImageInput, relative: Path) -> _Job:
        png = relative.with_suffix(".png")
        tinted = out / "overlays" / relative.with_suffix(".jpg") if overlays else None
        levels = out / "confidence" / png if confidence else None
        place = Place.of(image) if isinstance(image, Path) else None
        geotiff = out / GEOTIFF / relative.with_suffix(".tif") if place else None
        return _Job(name, image, out / png, tinted, levels, place, geotiff)

    if isinstance(images, str | Path):
        files = distributed.on_rank_zero(lambda: _files(Path(images), out))
        return [job(str(file), file, relative) for file, relative in files.items()]
    return [
        job(str(image), Path(image), Path(Path(image).name))
        if isinstance(image, str | Path)
        else job(f"Image {number}", image, Path(f"{number:04}"))
        for number, image in enumerate(unpack(images))
    ]


def _files(images: Path, out: Path) -> Mapping[Path, Path]:
    """Each image, and its path relative to `images`. An earlier run's results are left out."""
    if not images.is_dir():
        return {file: Path(file.name) for file in find_images(images)}
    files, target = find_input_images(images), out.resolve()
    if target != images.resolve() and target.is_relative_to(images.resolve()):
        files = [file for file in files if not file.resolve().is_relative_to(target)]
    if not files:
        raise ForesegError(f"There is no image in {images}.")
    return {file: file.relative_to(images) for file in files}


def _check_collisions(jobs: Sequence[_Job]) -> None:
    """Refuse to write over an input, or to write one file twice."""
    inputs = {_key(job.image) for job in jobs if isinstance(job.image, Path)}
    sharing = defaultdict(list)
    for job in jobs:
        for path in job.files:
            if (key := _key(path)) in inputs:
                raise ForesegError(
                    f"A result would replace the image {path}. Choose another --out."
                )
            sharing[key].append(job.name)
    clashes = dict.fromkeys(" and ".join(names) for names in sharing.values() if len(names) > 1)
    if clashes:
        raise ForesegError("These images would share a file. Rename one:\n" + "\n".join(clashes))


def _key(path: Path) -> str:
    return class_key(os.path.realpath(path))  # some disks ignore case

"""`discover`: cluster what a model predicts as background, to find candidate classes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from foreseg.data import Sample, Split
from foreseg.data.converting import converted_split
from foreseg.data.findings import Findings, counted
from foreseg.data.inputs import find_input_images
from foreseg.data.readers.folder import declared_in
from foreseg.data.unlabelled import open_image_sample
from foreseg.discovery.cluster_stats import ImageRegions, cluster_images
from foreseg.discovery.features import CellFeatures, DecodedImage, cell_features
from foreseg.discovery.folder import LISTING, MAPS, MAX_CLUSTERS, PAGE, Discovery, step_digest
from foreseg.discovery.gallery import gallery_page
from foreseg.discovery.grouping import find_regions
from foreseg.errors import ForesegError
from foreseg.model.folder import Model, opened
from foreseg.model.output_folder import check_apart
from foreseg.runtime import distributed
from foreseg.runtime.cache import digest
from foreseg.runtime.console import log, track
from foreseg.runtime.files import writing
from foreseg.runtime.outputs import Outputs
from foreseg.runtime.threads import map_ahead

_UNREADABLE_SHOWN = 10


def discover(
    model: str | Path | Model,
    images: str | Path,
    out: str | Path,
    *,
    clusters: int = 100,
    seed: int = 0,
    device: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Cluster what a model predicts as background in unlabelled images.

    `out/index.html` shows each cluster, and `out/clusters.json` lists them with the images most
    worth labelling. `add(model, out, new, from_clusters={"name": [3, 17]})` makes a class of some.
    An image that cannot be read is reported and left out.

    Args:
        model: A model folder, a name on the Hugging Face Hub, or a loaded `Model`.
        images: A folder of images, or one image.
        out: The folder to write. It may hold an earlier discovery, which is replaced.
        clusters: The most clusters to find, from 1 to 255.
        seed: The same seed gives the same clusters.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        overwrite: Also replace files that foreseg did not write, or that have changed since.

    Returns:
        The folder `out`.

    Raises:
        ForesegError: No image can be read, none has background, or `out` holds other files.
    """
    if not 1 <= clusters <= MAX_CLUSTERS:
        raise ForesegError(f"clusters is a number from 1 to {MAX_CLUSTERS}, not {clusters}.")
    if not 0 <= seed < 2**63:
        raise ForesegError(f"seed is a number from 0 to 2**63 - 1, not {seed}.")
    loaded = opened(model, device)
    outputs = Outputs(loaded.folder, images, overwrite=overwrite)
    work = partial(_discover, loaded, Path(images), Path(out), clusters, seed, outputs)
    with loaded.hardware.in_use():
        distributed.on_rank_zero(work)
    return Path(out)


def _discover(
    model: Model, images: Path, out: Path, most: int, seed: int, outputs: Outputs
) -> None:
    root = images if images.is_dir() else images.parent
    names = [path.relative_to(root).as_posix() for path in find_input_images(images)]
    names.sort(key=lambda name: digest(seed, name))  # a seeded shuffle
    network, findings = model.predictor.frozen.network, Findings()
    _make_folder(out, model, outputs)

    def open_one(name: str) -> Sample | None:
        with findings.collecting():
            return open_image_sample(name, root / name)
        return None

    readable = tuple(filter(None, track(map_ahead(open_one, names), "Checking", len(names))))
    split = Split((), readable, "", str(images), declared=declared_in(root))
    split = converted_split(split, model.conversion)

    def read(sample: Sample) -> DecodedImage | None:
        assert sample.stored
        with findings.collecting():
            pixels = split.conversion.apply(raster := sample.stored.read())
            name, key = sample.name, sample.image_digest
            return DecodedImage(name, key, pixels, sample.conversion, raster.valid)
        return None

    def with_regions(cells: CellFeatures) -> ImageRegions:
        regions = find_regions(cells.features, cells.background, seed)
        return ImageRegions(cells.name, cells.digest, regions)

    decoded = filter(
        None, track(map_ahead(read, split.samples), "Extracting features", len(readable))
    )
    features = cell_features(decoded, network, model.hardware)
    clusters, maps = cluster_images(map_ahead(with_regions, features), most, seed)
    findings.problems.sort()
    if not maps:
        findings.raise_problems(str(images))
    _warn_unreadable(findings.problems, out)
    if not clusters:
        raise ForesegError(
            f"{model.source.name} calls nothing in {images} background, so there is nothing to "
            "discover. Give it images that show something besides its classes."
        )
    discovery = Discovery(
        images=str(root.absolute()),
        model=model.source.name,
        model_mark=step_digest(model.description.lineage[-1]),
        classes=model.classes,
        seed=seed,
        unreadable=findings.problems,
        clusters=clusters,
    )
    discovery.write(out, maps, outputs)
    outputs.write(out / PAGE, gallery_page(out, discovery, maps, split.conversion))
    log.info(
        f"Found {counted(len(clusters), 'cluster')} in {counted(len(maps), 'image')}. "
        f"Open {out / PAGE} to see them, and how to make a class of some."
    )


def _make_folder(out: Path, model: Model, outputs: Outputs) -> None:
    """Create `out` before the slow part. It must be new, empty or an earlier discovery."""
    check_apart(model.folder, out)
    if out.exists() and not (out / MAPS).is_file() and (out.is_file() or any(out.glob("[!.]*"))):
        raise ForesegError(f"{out} exists, and `discover` did not write it. Choose another --out.")
    outputs.check(out / MAPS, out / LISTING, out / PAGE)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)


def _warn_unreadable(problems: Sequence[str], out: Path) -> None:
    for problem in problems[:_UNREADABLE_SHOWN]:
        log.warning(f"Left out {problem}")
    if more := problems[_UNREADABLE_SHOWN:]:
        log.warning(f"Left out {len(more):,} more, which {out / LISTING} lists.")

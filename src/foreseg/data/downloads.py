"""Downloading, verifying and unpacking PASCAL VOC with SBD, and ADE20K."""

import hashlib
import io
import shutil
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException, IncompleteRead
from pathlib import Path

from filelock import FileLock, Timeout

from foreseg.data.mask_files import encode_mask
from foreseg.errors import ForesegError
from foreseg.runtime.console import log, track
from foreseg.runtime.files import writing

_MAX_BYTES = 8 * 2**30  # four times the largest archive, packed or not
_MEGABYTE = 10**6
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str | None
    unpack: Callable[[Path, Path], None]
    """Called with the archive's file and the folder to unpack it into."""


@dataclass(frozen=True)
class Download:
    top: str
    """The folder that the archives make."""
    archives: tuple[Archive, ...]
    counts: dict[str, int]
    """How many files match each pattern under `top` in a complete copy."""


def _voc() -> Download:
    from torchvision.datasets import SBDataset
    from torchvision.datasets.voc import DATASET_YEAR_DICT

    voc = DATASET_YEAR_DICT["2012"]
    return Download(
        "VOCdevkit",
        (Archive(voc["url"], voc["md5"], _untar), Archive(SBDataset.url, SBDataset.md5, _add_sbd)),
        {
            "VOC2012/SegmentationClass/*.png": 2_913,
            "VOC2012/SegmentationClassAug/*.png": 10_582,
            "VOC2012/ImageSets/Segmentation/train_aug.txt": 1,
        },
    )


def _ade20k() -> Download:
    url = "https://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip"
    return Download(
        "ADEChallengeData2016",
        (Archive(url, None, _unzip),),
        {
            "images/training/*.jpg": 20_210,
            "annotations/training/*.png": 20_210,
            "images/validation/*.jpg": 2_000,
            "annotations/validation/*.png": 2_000,
            "objectInfo150.txt": 1,
        },
    )


SOURCES: dict[str, Callable[[], Download]] = {"voc": _voc, "ade20k": _ade20k}


def install(source: Download, folder: Path) -> None:
    """Unpack the archives in a temporary folder, and move the data into place once complete."""
    target = folder / source.top
    if target.exists():
        _check_counts(source, target, "Move it away, or choose another folder.")
        log.info(f"{target} is already complete.")
        return
    with _workspace(folder) as work:
        for archive in source.archives:
            _unpack(archive, folder, work)
        _check_counts(source, work / source.top, "The archive is not the expected one.")
        (work / source.top).rename(target)
    log.info(f"The data is ready in {folder}.")


@contextmanager
def _workspace(folder: Path) -> Iterator[Path]:
    """A hidden temporary folder, under a lock. One left by a killed download is removed first."""
    hidden = folder / ".foreseg-download"
    with writing(folder), ExitStack() as after_unlocking, ExitStack() as stack:
        try:
            stack.enter_context(FileLock(hidden / "lock", timeout=0))
        except Timeout as error:
            raise ForesegError(f"Another download into {folder} is running.") from error
        after_unlocking.callback(shutil.rmtree, hidden, ignore_errors=True)
        shutil.rmtree(work := hidden / "work", ignore_errors=True)
        work.mkdir()
        yield work


def _unpack(archive: Archive, folder: Path, work: Path) -> None:
    name = archive.url.rpartition("/")[2]
    file, origin = folder / name, str(folder / name)
    if not file.exists():
        file, origin = work / name, archive.url
        log.info(f"Downloading {archive.url}")
        with file.open("wb") as output:
            output.writelines(_fetch(archive.url, folder))
    with file.open("rb") as content:
        md5 = hashlib.file_digest(content, partial(hashlib.md5, usedforsecurity=False)).hexdigest()
    if archive.md5 not in (None, md5):
        raise ForesegError(
            f"{origin}: has the MD5 checksum {md5}, not {archive.md5}. Fetch it again."
        )
    try:
        archive.unpack(file, work)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ForesegError(f"{origin}: cannot be unpacked ({error}). Fetch it again.") from error
    (work / name).unlink(missing_ok=True)


def _fetch(url: str, folder: Path) -> Iterator[bytes]:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            total = response.length and -(-response.length // _MEGABYTE)
            chunks = iter(partial(response.read, _MEGABYTE), b"")
            for count, chunk in enumerate(track(chunks, "Megabytes", total)):
                _check_bytes(count * _MEGABYTE, url)
                yield chunk
            if response.length:  # what the server promised and did not send
                raise IncompleteRead(b"", response.length)
    except (OSError, HTTPException) as error:
        cause = "the connection ended early" if isinstance(error, IncompleteRead) else error
        raise ForesegError(
            f"Cannot download {url}: {cause}. Nothing was kept. Try again, or fetch the file "
            f"another way, put it in {folder} and give the same command."
        ) from error


def _check_bytes(count: int, where: object) -> None:
    if count > _MAX_BYTES:
        raise ForesegError(f"{where}: is over {_MAX_BYTES >> 30} GiB, so it is not the data set.")


def _untar(file: Path, work: Path) -> None:
    """Unpack plain files only. `extractall` has no filter for that before Python 3.11.4."""
    with tarfile.open(file) as archive:
        for member in track(archive.getmembers(), "Unpacking"):
            if not (target := (work / member.name).resolve()).is_relative_to(work.resolve()):
                raise tarfile.TarError(f"{member.name} lies outside it")
            if member.isfile() and (content := archive.extractfile(member)):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content.read())


def _unzip(file: Path, work: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        _check_bytes(sum(member.file_size for member in archive.infolist()), file.name)
        archive.extractall(work, track(archive.infolist(), "Unpacking"))


def _add_sbd(file: Path, work: Path) -> None:
    """Make train_aug: VOC's train masks, and SBD's for the other images that are not in val."""
    from scipy.io import loadmat

    root = work / "VOCdevkit" / "VOC2012"
    lists, masks = root / "ImageSets" / "Segmentation", root / "SegmentationClassAug"
    train, val = (set((lists / f"{split}.txt").read_text().split()) for split in ("train", "val"))
    masks.mkdir()
    for name in train:
        shutil.copy(root / "SegmentationClass" / f"{name}.png", masks)
    taken = train | val
    with tarfile.open(file) as archive:
        for member in track(archive, "Converting SBD's masks"):
            path = Path(member.name)
            if path.match("cls/[!.]*.mat") and path.stem not in taken:
                content = archive.extractfile(member) or io.BytesIO()
                mask = loadmat(io.BytesIO(content.read()))["GTcls"][0]["Segmentation"][0]
                (masks / f"{path.stem}.png").write_bytes(encode_mask(mask, class_count=21))
    names = sorted(mask.stem for mask in masks.iterdir())
    (lists / "train_aug.txt").write_text("".join(f"{name}\n" for name in names))


def _check_counts(source: Download, top: Path, advice: str) -> None:
    for pattern, expected in source.counts.items():
        if (found := len(list(top.glob(pattern)))) != expected:
            raise ForesegError(
                f"{source.top} has {found:,} files {pattern}, not {expected:,}. {advice}"
            )

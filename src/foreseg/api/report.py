"""`report`: an HTML page and tables about a study or a model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from foreseg.data import Data
from foreseg.data.used_files import used_files
from foreseg.drawing.pages import page_path
from foreseg.errors import ForesegError
from foreseg.model.folder import Model, opened
from foreseg.model.hub import ModelSource
from foreseg.runtime import distributed
from foreseg.runtime.console import log
from foreseg.runtime.hardware import Hardware
from foreseg.runtime.outputs import Outputs, is_stream
from foreseg.studies.reports.page import ReportPage
from foreseg.studies.reports.sources import is_model, read_model, read_study
from foreseg.studies.reports.tables import as_csv, as_latex, as_markdown
from foreseg.studies.results import RESULTS, STUDY

IMAGES = 60
_TABLE_SUFFIXES = ".csv", ".md", ".tex"


def report(
    folders: str | Path | Model | Sequence[str | Path | Model],
    out: str | Path | None = None,
    *,
    data: Data | None = None,
    setup: str | None = None,
    images: int = IMAGES,
    device: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a self-contained HTML report, and its tables beside it as .csv, .md and .tex.

    Args:
        folders: A study folder, several parts of one study, or one model: its folder, its name
            on the Hugging Face Hub, or a loaded `Model`.
        out: An HTML file, or a folder for report.html. By default the first study's folder, and
            `<model>-report.html` for a model.
        data: A study's data if it has moved, or the data to evaluate a model on.
        setup: The setup whose models are analysed. By default the study's first.
        images: How many test images each of those models is run on. 0 runs none.
        device: Such as "cpu" or "cuda:1". A loaded `Model` stays on its own device.
        overwrite: Also replace files that foreseg did not write, or that have changed since.
            Without it and `out`, the report takes a free name, such as report-2.html.

    Returns:
        The path of the page.

    Raises:
        ForesegError: If a folder is missing or damaged, the parts of a study do not compare, or
            a file is in the way at `out`.
    """
    given = [folders] if isinstance(folders, str | Path | Model) else folders
    sources = [one.source if isinstance(one, Model) else ModelSource.find(one) for one in given]
    paths = [source.folder for source in sources]
    if not paths:
        raise ForesegError("Name the folder of a study or a model.")
    if images < 0:
        raise ForesegError(f"--images must be 0 or more, not {images}.")
    of_model = len(paths) == 1 and is_model(paths[0])
    if of_model and setup is not None:
        raise ForesegError(f"{paths[0]} is a model, and --setup is for a study.")
    hardware = Hardware.choose(device)  # refuse a bad device before any work
    records = (folder / name for folder in paths for name in (STUDY, RESULTS))
    outputs = Outputs(data, *records, referred=used_files(data), overwrite=overwrite)
    study = None if of_model else read_study(paths, data, with_images=images > 0)
    path = distributed.on_rank_zero(lambda: _page_path(sources, out, of_model, outputs))
    source = study or read_model(opened(given[0], device), data)
    page = partial(ReportPage, source, setup, images, device)
    with hardware.in_use():
        distributed.on_rank_zero(lambda: _write(page(), path, outputs))
    return path


def _page_path(
    sources: Sequence[ModelSource], out: str | Path | None, of_model: bool, outputs: Outputs
) -> Path:
    """Where the page goes. It is never in a model, and it and its tables may be written."""
    first = sources[0]
    if out is not None:
        path = page_path(out, "report.html")
    elif first.repository:  # not into the Hub's cache
        path = outputs.free(Path("report.html"), *_TABLE_SUFFIXES)
    else:
        beside = Path(f"{first.folder.resolve()}-report.html")
        path = outputs.free(beside if of_model else first.folder / "report.html", *_TABLE_SUFFIXES)
    if any(
        is_model(s.folder) and path.resolve().is_relative_to(s.folder.resolve()) for s in sources
    ):
        raise ForesegError(
            f"{path} is inside the model, which never changes. Choose another --out."
        )
    outputs.check(path, *map(path.with_suffix, _TABLE_SUFFIXES))
    return path


def _write(page: ReportPage, path: Path, outputs: Outputs) -> None:
    outputs.write(path, page.render())
    tables = [] if is_stream(path) else page.tables
    if tables:
        texts = as_csv(tables), as_markdown(tables, page.caption), as_latex(tables, page.caption)
        for suffix, text in zip(_TABLE_SUFFIXES, texts, strict=True):
            outputs.write(path.with_suffix(suffix), text.encode())
    for note in page.left_out:
        log.info(f"Left out: {note}")
    beside = f" Its tables are beside it, as {', '.join(_TABLE_SUFFIXES)}." if tables else ""
    log.info(f"The report is {path}.{beside}")

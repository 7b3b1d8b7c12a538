"""`check`: how a data set is read, what is wrong with it, and what its labels look like."""

import os
from dataclasses import asdict
from json import dumps
from pathlib import Path

from foreseg.data import summary
from foreseg.data.dataset import scan_dataset
from foreseg.data.findings import some
from foreseg.data.readers.python import Pairs
from foreseg.data.scenario import Names, split_names
from foreseg.data.summary import CheckResult
from foreseg.data.used_files import used_files
from foreseg.drawing.check_page import check_page
from foreseg.drawing.pages import page_path
from foreseg.errors import ForesegError
from foreseg.runtime.cache import Cache, digest
from foreseg.runtime.console import log, show_table
from foreseg.runtime.files import write_file
from foreseg.runtime.outputs import Outputs

SHEETS = Cache("sheets", max_bytes=100 * 2**20)


def check(
    data: str | os.PathLike[str] | Pairs,
    *,
    out: str | os.PathLike[str] | None = None,
    json: str | os.PathLike[str] | None = None,
    classes: Names | None = None,
    overwrite: bool = False,
) -> CheckResult:
    """Run the checks that training runs, print what was read, and draw a sheet of overlays.

    Args:
        data: A folder, a YAML or COCO file, or an indexable data set of (image, mask) pairs.
        out: The sheet's HTML file, or a folder for check.html. By default it goes to the cache.
        json: A file to write the result to.
        classes: Names for data that has none: the class of binary masks, or the ids from 1 up.
        overwrite: Replace files at `out` and `json` that foreseg did not write, or that changed.

    Returns:
        The layout, the counts of images and pixels, and what was assumed.

    Raises:
        ForesegError: With all of the data's problems, after the sheet and `json` are written.
    """
    outputs = Outputs(data, referred=used_files(data), overwrite=overwrite)
    sheet = None if out is None else page_path(out, "check.html")
    outputs.check(sheet, json)
    scan = scan_dataset(data, split_names(classes))
    page = sheet or SHEETS.folder / f"{digest(str(Path(scan.source).absolute()))[:12]}.html"
    result = summary.summarise(scan, page)
    if sheet:
        outputs.write(sheet, check_page(scan, result))
    is_drawn = bool(sheet) or _cache_sheet(page, check_page(scan, result))
    if json is not None:
        outputs.write(json, dumps(asdict(result), indent=2).encode() + b"\n")
    if scan.checked:
        title = f"{scan.source}: {summary.headline(result)}"
        show_table(summary.CLASS_COLUMNS, summary.class_rows(result), title)
        if absent := summary.absent_classes(result):
            log.info(f"Listed but without pixels: {some(absent, 12)}.")
    for level, message in scan.findings.messages():
        log.log(level, message)
    if scan.checked and is_drawn:
        log.info(f"Overlays: {result.sheet}")
    scan.findings.raise_problems(scan.source)
    log.info("No problems found.")
    return result


def _cache_sheet(path: Path, content: bytes) -> bool:
    SHEETS.trim()
    try:
        write_file(path, content)
    except ForesegError:
        log.warning(f"The overlays cannot be written to the cache {path.parent}. Give --out.")
        return False
    return True

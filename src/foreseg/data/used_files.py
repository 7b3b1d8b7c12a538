"""The files that a data set consists of, wherever they lie, so that no output replaces one."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from foreseg.data.findings import Findings
from foreseg.data.readers import list_folder
from foreseg.data.readers.folder import Folder, open_folder
from foreseg.errors import ForesegError
from foreseg.runtime.outputs import is_own


def used_files(*data_sets: object) -> Iterator[Path]:
    """The images, labels and lists of those `data_sets` that are paths, in all their splits."""
    for data in data_sets:
        if isinstance(data, str | os.PathLike):
            with suppress(ForesegError):  # the command reports it, when it opens the data
                yield from _used_in(open_folder(Path(data), Findings()))


def _used_in(folder: Folder) -> list[Path]:
    try:
        listed = [file for entry in list_folder(folder).entries for file in entry.files]
    except ForesegError:  # any file may be meant, but for a report on this very problem
        return [file for file in folder.files if not is_own(file)]
    unused = set(chain.from_iterable(folder.findings.passed_over.values()))
    others = [file for file in folder.files if folder.relative(file) not in unused]
    return [*listed, *others, *filter(None, [folder.annotation_file])]

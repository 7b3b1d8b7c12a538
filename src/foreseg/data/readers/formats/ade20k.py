"""The ADE20K scene parsing benchmark, ADEChallengeData2016."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from foreseg.data.disk import read_lines
from foreseg.data.limits import MAX_TABLE_BYTES
from foreseg.data.listing import Listing
from foreseg.data.names import BACKGROUND_NAME, LabelMap
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.mask_folders import Pairing, entries
from foreseg.data.readers.pairing import match_by_name


def read(folder: Folder) -> Listing | None:
    tables = folder.named("objectinfo150.txt")
    if not tables:
        return None
    root = tables[0].parent
    label_map = folder.configured or _read_object_info(tables[0])
    images, masks = folder.images_in(root / "images"), folder.images_in(root / "annotations")
    if not masks:
        return None
    folder.use(tables[0])
    inner = replace(folder, root=root, files=images + masks, configured=label_map)
    listed = entries(inner, Pairing(match_by_name(inner, images, masks), images, masks))
    return Listing("ade20k", listed, fixed_splits=True, exact_edges=True, has_own_splits=True)


def _read_object_info(table: Path) -> LabelMap:
    """A class is named by its first synonym, or by all of them if two classes share the first.

    Label 0, "other objects", is the background. The evaluation protocol decides whether it counts.
    """
    synonyms = [line.split("\t")[-1].strip() for _, line in read_lines(table, MAX_TABLE_BYTES)[1:]]
    firsts = [text.replace(";", ",").split(",")[0].strip() for text in synonyms]
    times = Counter(firsts)
    names = [a if times[a] == 1 else b for a, b in zip(firsts, synonyms, strict=True)]
    return LabelMap.in_order(table, [BACKGROUND_NAME, *names])

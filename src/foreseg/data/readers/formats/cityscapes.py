"""Cityscapes' layout. Without a class list, the benchmark's 19 classes, and void for the rest."""

from foreseg.data.listing import Listing
from foreseg.data.names import VOID_NAME, LabelMap, loose_key
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.pairing import mask_entry

_ALL_IDS, _TRAIN_IDS = "_gtfine_labelids.png", "_gtfine_labeltrainids.png"


def read(folder: Folder) -> Listing | None:
    ending = next(filter(folder.with_suffix, (_ALL_IDS, _TRAIN_IDS)), None)
    if ending is None:
        return None
    masks, benchmark = folder.with_suffix(ending), _label_map(ending)
    label_map = folder.label_map_for(masks[0])
    label_map = label_map or (benchmark if folder.may_have(benchmark) else LabelMap())
    # A list that only repeats the benchmark's classes says nothing of their ids.
    is_repeated = {loose_key(n) for _, n in label_map.names} >= {
        name for _, name in benchmark.names if name != VOID_NAME
    }
    if is_repeated and not folder.configured and label_map.positional:
        label_map = benchmark
    images = {file.stem.removesuffix("_leftImg8bit"): file for file in folder.images}
    entries = []
    for mask in masks:
        name, split = mask.name[: -len(ending)], folder.parse(mask).split
        if name in images:
            entries.append(mask_entry(name, split, images[name], mask, label_map))
        elif split != "test":
            folder.findings.problems.append(
                f"{mask}: has no {name}_leftImg8bit.png. Unpack leftImg8bit next to gtFine."
            )
    if label_map is not benchmark:
        folder.pass_over(
            (file for file in folder.images if "_gtfine_" in file.name.lower()),
            "Other masks are left out",
        )
        return Listing("cityscapes", entries)
    folder.findings.assumptions.append(
        "The classes are taken to be Cityscapes', and a background class without pixels is added."
    )
    return Listing("cityscapes", entries, fixed_splits=True, exact_edges=True, has_own_splits=True)


def _label_map(ending: str) -> LabelMap:
    from torchvision.datasets import Cityscapes

    names = [VOID_NAME if c.ignore_in_eval else c.name for c in Cityscapes.classes if c.id >= 0]
    if ending == _TRAIN_IDS:
        names = [name for name in names if name != VOID_NAME]
    return LabelMap.of("Cityscapes' class list", enumerate(names))

"""The final list of classes: the data's names after renaming, merging and ignoring."""

from collections.abc import Iterable

from foreseg.data.class_lists import parse_colour
from foreseg.data.config import CONFIG_FILE, DataConfig
from foreseg.data.findings import Findings, some
from foreseg.data.limits import MAX_CLASSES
from foreseg.data.names import (
    BACKGROUND_NAME,
    VOID_NAME,
    class_key,
    distinct,
    is_background,
    is_foreground,
    is_unlabelled,
    is_void,
)
from foreseg.data.sample import BACKGROUND, IGNORE
from foreseg.errors import ForesegError


def ignored_codes(config: DataConfig, names: Iterable[str]) -> dict[str, int]:
    """The entries under `ignore` that are ids or colours. A class name comes first."""
    known = set(map(class_key, names))
    codes = {
        text: int(text) if text.isdecimal() else parse_colour(text)
        for text in config.ignore
        if class_key(text) not in known
    }
    return {text: code for text, code in codes.items() if code is not None}


def number_classes(
    names: list[str], config: DataConfig, findings: Findings
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The final classes, background first, and each of `names`' class index or `IGNORE`."""
    changes = _renamings(names, config, findings)
    final = {name: changes.get(class_key(name), name) for name in names}
    classes = (BACKGROUND_NAME, *distinct(filter(is_foreground, final.values())))
    if len(classes) > MAX_CLASSES:
        raise ForesegError(f"{len(classes):,} classes are over the limit of {MAX_CLASSES:,}.")
    indices = {class_key(name): index for index, name in enumerate(classes)}
    # Next to a background class, "unlabelled" can only mean pixels that were not annotated.
    has_background = any(map(is_background, final.values()))

    def index(name: str) -> int:
        if is_foreground(name):
            return indices[class_key(name)]
        void = is_void(name) or (is_unlabelled(name) and has_background)
        if name != VOID_NAME and not is_background(name):
            taken = "ignored in training and evaluation" if void else "taken as background"
            findings.assumptions.append(f"Pixels labelled {name!r} are {taken}.")
        return IGNORE if void else BACKGROUND

    return classes, {name: index(new) for name, new in final.items()}


def _renamings(names: list[str], config: DataConfig, findings: Findings) -> dict[str, str]:
    """The new name of each class that the config mentions, by `class_key`."""
    known = {class_key(name) for name in [*names, BACKGROUND_NAME]}
    codes = ignored_codes(config, names)
    wanted = [
        *config.rename.items(),
        *((old, new) for new, olds in config.merge.items() for old in olds),
        *((old, VOID_NAME) for old in config.ignore if old not in codes),
    ]
    for name in [*dict(wanted), *config.priority]:
        if class_key(name) not in known:
            findings.problems.append(
                f"The data's YAML file mentions {name!r}, which is not one of its classes: "
                f"{some(distinct(filter(is_foreground, names)), 30)}."
            )
    changes: dict[str, str] = {}
    for old, new in wanted:
        for name in filter(is_background, names) if is_background(old) else [old]:
            if changes.setdefault(class_key(name), new) != new:
                findings.problems.append(
                    f"The data's YAML file changes {old!r} in two ways. Keep one."
                )
    return changes


def check_balance(
    pixels: dict[int, int], classes: tuple[str, ...], source: str, findings: Findings
) -> None:
    """Report data that has no foreground pixels, or no negatives for its classes."""
    labelled = sorted(pixels.keys() - {BACKGROUND, IGNORE})
    is_sparsely_labelled = pixels.get(IGNORE, 0) > 0.25 * sum(pixels.values())
    if not labelled:
        findings.problems.append(
            f"{source}: no pixel belongs to a class. The masks are empty, or the labels are only "
            f"boxes, or {CONFIG_FILE} ignores them all."
        )
    elif BACKGROUND not in pixels and (len(labelled) == 1 or is_sparsely_labelled):
        findings.warnings.append(
            "no pixel is background, so no negatives remain for "
            f"{some(repr(classes[index]) for index in labelled)} outside what is labelled, and "
            "false positives there cost nothing. Label the background rather than ignoring it."
        )

"""Empty masks, which mean either that an image shows no class or that nobody has labelled it."""

from itertools import takewhile

from foreseg.data.config import CONFIG_FILE, DataConfig
from foreseg.data.findings import Findings, question, some
from foreseg.data.labelling import CheckedSample
from foreseg.runtime.grouping import grouped

_FEW = 5


def settle_empty_masks(
    checked: list[CheckedSample], config: DataConfig, source: str, findings: Findings
) -> list[CheckedSample]:
    """The samples to use. If the labelling looks unfinished, the user is asked."""
    empty = [item.sample.name for item in checked if item.is_empty]
    if not empty:
        return checked
    if config.empty_masks == "skip":
        findings.file_notes["An image with an empty mask is left out"] += empty
        return [item for item in checked if not item.is_empty]
    is_settled = "background" in (config.empty_masks, config.without_labels)
    if len(empty) == len(checked):  # hard negatives, or refused as such
        return checked
    counts = f"{len(empty):,} of {len(checked):,} masks are empty"
    if is_settled:
        findings.assumptions.append(f"{counts}, and count as all background.")
    elif any(map(_looks_unfinished, grouped(checked, lambda item: item.split).values())):
        readings = {
            "those images show none of the classes": {"empty_masks": "background"},
            "nobody has labelled them": {"empty_masks": "skip"},
        }
        findings.problems.append(str(question(f"{source}: {counts}: {some(empty)}.", readings)))
    else:
        findings.warnings.append(
            f"{counts}, and count as all background: {some(empty)}. If nobody has labelled those "
            f"images, put `empty_masks: skip` in {CONFIG_FILE}."
        )
    return checked


def _looks_unfinished(items: list[CheckedSample]) -> bool:
    """Whether nine in ten masks are empty, or so many of the last that it is no coincidence."""
    count = sum(item.is_empty for item in items)
    by_number = sorted(items, key=lambda item: (len(item.sample.name), item.sample.name))
    last = max(
        len(list(takewhile(lambda item: item.is_empty, reversed(order))))
        for order in (items, by_number)
    )
    rate_before = (count - last + 1) / (len(items) - last + 2)
    has_stopped = 10 * last >= len(items) and last >= _FEW and rate_before**last < 0.001
    return has_stopped or count >= max(0.9 * len(items), 4 * _FEW)

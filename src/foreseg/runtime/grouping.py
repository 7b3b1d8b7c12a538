"""Grouping items by a key, and picking a few of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """`items` by their `key`, in the order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def spaced(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` of `items`, evenly spaced from the first to the last."""
    count = min(count, len(items))
    return [items[n * (len(items) - 1) // max(count - 1, 1)] for n in range(count)]

"""What a reader returns: the images, and a function to read each one's labels."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from foreseg.data.masks import RawMask
from foreseg.data.names import LabelMap
from foreseg.data.raster import Raster
from foreseg.data.resizing import Size

EntryImage = Path | Callable[[], Raster]


@dataclass(frozen=True, slots=True)
class Entry:
    """An image and its labels, neither of them opened yet."""

    name: str
    split: str
    """"train", "val", "test", or empty if the data does not say."""
    image: EntryImage
    read_labels: Callable[[Size], RawMask]
    """Given the size of the upright image, returns values of that size."""
    label_map: LabelMap
    where: str
    """How messages refer to the labels."""
    inputs: tuple[object, ...] | None
    """The cache key: the paths and plain values that the labels depend on. `None` if unknown."""
    document: Path | None = None
    """The annotation file, if it lists many images."""

    @property
    def files(self) -> list[Path]:
        return [item for item in (self.image, *(self.inputs or ())) if isinstance(item, Path)]


@dataclass(frozen=True)
class Listing:
    layout: str
    entries: list[Entry]
    fixed_splits: bool = False
    """Whether a val split stays one even when it is the only split."""
    exact_edges: bool = False
    """Whether the masks are known not to be smoothed, as a benchmark's are."""
    has_own_splits: bool = False
    """Whether the format itself has said all there is to say about the splits."""

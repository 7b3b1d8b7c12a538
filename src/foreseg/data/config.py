"""foreseg.yaml: a data set's optional configuration, such as classes to rename or ignore."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from foreseg.data.class_lists import parse_colour, read_class_list
from foreseg.data.conversion import Declared
from foreseg.data.names import LabelMap
from foreseg.errors import ForesegError

CONFIG_FILE = "foreseg.yaml"

Name = Annotated[str, Field(pattern=r"\S")]
NameList = Annotated[list[Name], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
ClassNames = Annotated[dict[int, Name] | list[Name], Field(union_mode="left_to_right")]


class DataConfig(Declared, BaseModel):
    """`docs/your-own-data.md` explains each key."""

    data: str = "."
    layout: str | None = None
    images: NameList = []
    masks: NameList = []
    splits: dict[Literal["train", "val", "test"], NameList] = {}
    class_list: Name | None = None
    classes: ClassNames = []
    colours: dict[str, Name] = Field({}, validation_alias=AliasChoices("colours", "colors"))
    rename: dict[Name, Name] = {}
    merge: dict[Name, NameList] = {}
    ignore: NameList = []
    priority: NameList = []
    without_labels: Literal["skip", "background"] | None = None
    empty_masks: Literal["skip", "background"] | None = None
    exact_edges: bool = False
    hold_out: float = Field(0.2, gt=0, le=1)

    def label_map(self, source: Path, root: Path) -> LabelMap | None:
        """The classes and colours given here, which replace those of the data in `root`."""
        if self.class_list and (self.classes or self.colours):
            raise ForesegError(f"{source}: give `class_list`, or `classes` and `colours`.")
        if self.class_list:
            return read_class_list(root / self.class_list)
        if not self.colours:
            return label_map_of(source, self.classes) if self.classes else None
        colours = []
        for text, name in self.colours.items():
            if (code := parse_colour(text)) is None:
                raise ForesegError(
                    f'{source}: {text!r} is not a colour. Write lines such as `"#fa3253": name` '
                    'or `"250,50,83": name` under `colours`.'
                )
            colours.append((code, name))
        return LabelMap.of(source, [*label_map_of(source, self.classes).names, *colours])


def label_map_of(source: object, classes: dict[int, str] | list[str]) -> LabelMap:
    if isinstance(classes, dict):
        return LabelMap.of(source, classes.items())
    return LabelMap.in_order(source, classes)

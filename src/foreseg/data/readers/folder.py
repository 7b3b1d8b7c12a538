"""A data set's folder: its files, what each one's path implies, and which are accounted for."""

import copy
import gc
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from foreseg.data.class_lists import find_class_lists, read_class_list
from foreseg.data.config import CONFIG_FILE, DataConfig
from foreseg.data.conversion import Declared
from foreseg.data.disk import existing, walk
from foreseg.data.documents import read_yaml, validated
from foreseg.data.findings import Findings, Readings, question
from foreseg.data.images import is_image
from foreseg.data.names import LabelMap, class_key, is_foreground, loose_key
from foreseg.data.readers.looks import looks_like_mask
from foreseg.data.readers.words import Folders, split_folders, tags
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped

_CONFIG_NAME = re.compile(r"\.?foreseg(\.ya?ml)+(\.txt)?", re.IGNORECASE)


class PathParts(NamedTuple):
    """A parsed path: train/images/day/a.jpg is ("train", "images", "day/a")."""

    split: str
    role: str
    """Empty unless the folders' names point to just one of "images" and "masks"."""
    name: str


@dataclass
class Folder:
    root: Path
    files: list[Path]
    config: DataConfig = field(default_factory=DataConfig)
    configured: LabelMap | None = None
    """The classes and colours in the config, which replace those in the folder."""
    findings: Findings = field(default_factory=Findings)
    given_names: Sequence[str] = ()
    """The classes that the user passed."""
    annotation_file: Path | None = None
    """The file of labels, if the user named one instead of a folder."""
    accounted: dict[Path, str] = field(default_factory=dict)
    """Why a file is passed over, or nothing if it is used. A listing's own files need no entry."""

    def __post_init__(self) -> None:
        self.images = [file for file in self.files if is_image(file)]
        self._names = {file: file.name.lower() for file in self.files}
        self.parse = cache(self._parse)
        self.looks_like_mask = cache(looks_like_mask)
        self._parse_once = cache(self._parse_folders)
        self.splits_of = cache(self._find_splits)
        self._own_set = cache(self._find_own_set)
        self._read_once = cache(read_class_list)

    def attempt(self, without: Container[Path] = ()) -> "Folder":
        """A copy for one reader to try, with findings and accounts of its own."""
        other = copy.copy(self)
        other.findings, other.accounted = Findings(), dict(self.accounted)
        if without:
            other._names = {f: name for f, name in self._names.items() if f not in without}
            other.files = list(other._names)
            other.images = [file for file in self.images if file not in without]
        return other

    def use(self, *files: Path) -> None:
        self.pass_over(files, "")

    def pass_over(self, files: Iterable[Path], reason: str) -> None:
        self.accounted.update(dict.fromkeys(files, reason))

    def ask(self, doubt: str, readings: Readings) -> ForesegError:
        return question(f"{self.root}: {doubt}", readings)

    def images_in(self, folder: Path) -> list[Path]:
        return [file for file in self.images if file.parts[: len(folder.parts)] == folder.parts]

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file, name in self._names.items() if name.endswith(suffixes)]

    def named(self, *names: str) -> list[Path]:
        return [file for file, name in self._names.items() if name in names]

    def documents(self, suffix: str) -> list[Path]:
        """The annotation files to consider."""
        if self.annotation_file:
            return [self.annotation_file] if self.annotation_file.suffix.lower() == suffix else []
        return self.with_suffix(suffix)

    def folders(self, file: Path) -> Folders:
        return file.parts[len(self.root.parts) : -1]

    def relative(self, path: Path) -> str:
        return "/".join(path.parts[len(self.root.parts) :]) or "."

    def _parse(self, file: Path) -> PathParts:
        split, role, prefix = self._parse_once(self.folders(file))
        return PathParts(split, role, unicodedata.normalize("NFC", prefix + file.stem))

    def splits_in(self, folders: Folders) -> list[str]:
        """The split that each of `folders` stands for, if any."""
        return [self._split_folders.get(folders[: n + 1], "") for n in range(len(folders))]

    def _parse_folders(self, folders: Folders) -> PathParts:
        roles, prefix = [], ""
        for depth, name in enumerate(folders):
            if found := self.tags(name):
                roles += [role for role in ("masks", "images") if role in found][:1]
            elif folders[: depth + 1] != self.common_folders[: depth + 1]:
                prefix += f"{name}/"
        split, _ = self.splits_of(folders)
        return PathParts(split, roles[0] if len(set(roles)) == 1 else "", prefix)

    def _find_splits(self, folders: Folders) -> tuple[str, frozenset[str]]:
        """The split of the files in `folders`, and all the splits that those mention.

        The innermost counts, except that val/train/ is a class in val unless val/ holds everything.
        """
        splits = self.splits_in(folders)
        held_out = [s for s in splits[len(self.common_folders) :] if s in ("val", "test")]
        named = list(filter(None, splits))
        return (held_out or named or [""])[-1], frozenset(named)

    def tags(self, name: str) -> frozenset[str]:
        if name in self.config.images or name in self.config.masks:
            return frozenset({"images" if name in self.config.images else "masks"})
        return tags(name)

    @cached_property
    def _split_folders(self) -> dict[Folders, str]:
        return split_folders({self.folders(file) for file in self.files})

    @cached_property
    def image_folders(self) -> set[Folders]:
        return set(map(self.folders, self.images))

    @cached_property
    def common_folders(self) -> Folders:
        """The folders that hold all the images, such as the one that unzipping adds."""
        return common_prefix(*self.image_folders)

    def label_map_for(self, file: Path) -> LabelMap | None:
        """The configured classes, or else the class list nearest above `file`."""
        if self.configured:
            return self.configured
        lists = self._class_lists
        # The only list may lie anywhere, as among the training masks.
        places = lists if len(lists) == 1 else file.parents
        for first, *others in (lists[place] for place in places if place in lists):
            label_map = self._read_once(first)
            if first not in self.accounted:
                self._check_lists_agree(first, others)
                self.use(first)
            if (own := self._own_set(first)) and self.folders(file)[: len(own)] != own:
                path = self.relative(first)
                raise self.ask(
                    f"{path} lies in another set than {self.relative(file)}. Give each its own "
                    "list, unless they share it.",
                    {"they share it": {"class_list": path}},
                )
            return label_map
        return None

    def may_have(self, benchmark: LabelMap) -> bool:
        """Whether the classes that the user passed, if any, are among a benchmark's."""
        given = map(loose_key, filter(is_foreground, self.given_names))
        return set(given) <= {loose_key(name) for _, name in benchmark.names}

    def _find_own_set(self, class_list: Path) -> Folders:
        """The folder of a list that lies in one of several sets, each with masks of its own."""
        folders = self.folders(class_list)
        for depth, split in enumerate(self.splits_in(folders)):
            if not split and not self.tags(folders[depth]):
                own = folders[: depth + 1]
                inside = self.images_in(self.root.joinpath(*own))
                if len(inside) < len(self.images):
                    return own if any(self.parse(f).role == "masks" for f in inside) else ()
        return ()

    def _check_lists_agree(self, first: Path, others: list[Path]) -> None:
        names = {code: class_key(name).strip("_") for code, name in self._read_once(first).names}
        for other in others:
            try:
                listed = self._read_once(other).names
            except ForesegError:  # no class list after all; it is reported as unused
                continue
            listed_keys = {code: class_key(name).strip("_") for code, name in listed}
            if any(names.get(code, key) != key for code, key in listed_keys.items()):
                paths = map(self.relative, (first, other))
                raise self.ask(
                    "its class lists disagree.", {path: {"class_list": path} for path in paths}
                )

    @cached_property
    def _class_lists(self) -> dict[Path, list[Path]]:
        found = find_class_lists(self.with_suffix(".txt", ".csv", ".names"), bool(self.given_names))
        return grouped(found, lambda file: file.parent)

    def images_called(self, name: str) -> list[Path]:
        """The images with this file name, or else with this stem."""
        by_name, by_stem = self._images_by_name
        return by_name.get(_upload_key(name)) or by_stem.get(_upload_key(name), [])

    def find_image(
        self, written: str, annotation: Path, split: str, other_than: Path | None = None
    ) -> Path | None:
        """The image in this folder that an annotation file means by the path `written`.

        The path may be another machine's, so it is only compared with the files that are here.
        """
        parts = [class_key(part) for part in PureWindowsPath(written).parts]
        candidates = [f for f in self.images_called(parts[-1]) if f != other_than] if parts else []
        if len(candidates) <= 1:
            return next(iter(candidates), None)

        def match_score(file: Path) -> tuple[int, ...]:
            parsed = self.parse(file)
            return (
                not split or parsed.split in (split, ""),
                len(common_prefix(parts[::-1], map(class_key, file.parts[::-1]))),
                file.parent == annotation.parent,
                parsed.role != "masks",
                len(common_prefix(file.parts, annotation.parts)),
                parsed.name == self.parse(annotation).name,
                parsed.role == "images",
            )

        best, second, *_ = sorted(candidates, key=match_score, reverse=True)
        if match_score(best) == match_score(second):
            raise ForesegError(f"{annotation}: {written} could be {best} or {second}. Keep one.")
        return best

    @cached_property
    def _images_by_name(self) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
        by_name = grouped(self.images, lambda file: _upload_key(file.name))
        return by_name, grouped(self.images, lambda file: _upload_key(file.stem))

    def refuse_configured_classes(self, layout: str) -> None:
        if self.configured:
            raise ForesegError(
                f"{self.configured.source}: `classes` and `colours` do not apply to {layout} "
                "files, which name their own classes. Use `rename`."
            )


def _upload_key(name: str) -> str:
    """A file name as a labelling server keeps it: "a (1).jpg" becomes "a_1.jpg"."""
    return re.sub(r"[()]", "", class_key(name)).replace(" ", "_")


def common_prefix(*paths: Iterable[str]) -> tuple[str, ...]:
    """The leading parts that all `paths` have in common."""
    levels = takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))
    return tuple(level[0] for level in levels)


@contextmanager
def gc_paused() -> Iterator[None]:
    """A listing makes many objects that all stay, and searching them took 40% of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@gc_paused()
def open_folder(path: Path, findings: Findings, given_names: Sequence[str] = ()) -> Folder:
    """Open a data set given as a folder, as a YAML config or as a file of annotations."""
    files = list(walk(path)) if existing(path).is_dir() else None
    yaml = path if files is None else _find_config(path, files)
    config, is_own = DataConfig(), _CONFIG_NAME.fullmatch(yaml.name)
    is_config = (is_own or yaml.suffix.lower() in (".yaml", ".yml")) and yaml.is_file()
    if is_config:
        config = _read_config(yaml)
        if (data := existing(yaml.parent / Path(config.data).expanduser())) != path:
            path, files = data, None
    root, annotation_file = path, None
    if not path.is_dir():
        if path.suffix.lower() not in (".json", ".xml"):
            raise ForesegError(
                f"{path} is not a folder, or a YAML, JSON or XML file. If it is an archive, "
                "unpack it."
            )
        annotation_file = path.absolute()
        root = annotation_file.parent
        if root.name.lower() == "annotations":
            root = root.parent
    files = list(walk(root)) if files is None else files
    if config.layout == "yolo" and is_config and not is_own:
        files = _with_yolo_file(yaml, files)
    label_map = config.label_map(yaml, root)
    folder = Folder(root, files, config, label_map, findings, given_names, annotation_file)
    folder.use(yaml, root / (config.class_list or "."))
    return folder


def declared_in(images: Path) -> Declared:
    """What the config in a folder of plain images, or beside one image, says about them."""
    file = (images if images.is_dir() else images.parent) / CONFIG_FILE
    return _read_config(file) if file.is_file() else Declared()


def _find_config(root: Path, files: list[Path]) -> Path:
    """The folder's config however its ending is spelt, or `root` if it has none."""
    found = [
        file for file in [*files, *root.glob(".foreseg.*")] if _CONFIG_NAME.fullmatch(file.name)
    ]
    own = [file for file in found if file.parent == root]
    if root / CONFIG_FILE in own:
        return root / CONFIG_FILE
    if len(own) > 1:
        raise ForesegError(f"{own[0]} and {own[1].name} both describe the data. Keep one.")
    if found and not own:
        raise ForesegError(
            f"{found[0]} describes a folder inside {root}. Give that folder as the data, or "
            f"describe the whole in a {root / CONFIG_FILE}, which may be empty."
        )
    return own[0] if own else root


def _with_yolo_file(yaml: Path, files: list[Path]) -> list[Path]:
    """`files`, with `yaml` as their only YAML file if it is YOLO's own."""
    if "names" not in read_yaml(yaml):
        return files
    return [yaml, *(file for file in files if file.suffix.lower() not in (".yaml", ".yml"))]


def _read_config(file: Path) -> DataConfig:
    content = read_yaml(file)
    if isinstance(content, dict) and "names" in content and not _CONFIG_NAME.fullmatch(file.name):
        # YOLO's own file. Its `path` is often that of the machine it was written on.
        path = str(content.get("path", "."))
        content = {"layout": "yolo", "data": path if (file.parent / path).is_dir() else "."}
    return validated(DataConfig, content, file)

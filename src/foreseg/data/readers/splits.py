"""Dividing entries into splits: by declaration, by lists or tables, or else by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from foreseg.data.config import CONFIG_FILE
from foreseg.data.disk import contains_any, existing, read_lines
from foreseg.data.documents import read_json
from foreseg.data.findings import some
from foreseg.data.images import is_image
from foreseg.data.listing import Entry
from foreseg.data.names import class_key
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.words import SPLIT_WORD, SPLITS, split_in, tags
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped

_LIST_SUFFIXES = ".txt", ".csv", ".lst"
_MAX_TABLES = 20
"""With more such files than this, they are labels."""
_SHORT_TRAIN = re.compile(r"(?:(?<=[a-z])Tr|(?i:(?<![a-z])tr))(?![A-Za-z])")  # imagesTr, DUTS-TR
_USUAL_LIST = re.compile(r"(autosplit_)?(train|val|valid|validation)\.txt", re.IGNORECASE)


def divide(folder: Folder, entries: list[Entry]) -> list[Entry]:
    if folder.config.splits:
        declared = {
            str(split): [existing(folder.root / path) for path in paths]
            for split, paths in folder.config.splits.items()
        }
        return divide_as_declared(folder, entries, declared, CONFIG_FILE)
    if any(entry.split == "val" for entry in entries):
        return entries
    if lists := _find_lists(folder, entries):
        return divide_as_declared(folder, entries, lists, "the lists of splits")
    if tabled := _divide_by_table(folder, entries):
        return tabled
    if not any(entry.split for entry in entries):
        named = [split_in(entry.name.rpartition("/")[2]) for entry in entries]
        if all(named) and {"train"} < set(named):
            folder.findings.assumptions.append("The splits are taken from the files' names.")
            return [replace(e, split=split) for e, split in zip(entries, named, strict=True)]
    _check_not_pooled(folder, entries)
    return entries


def divide_as_declared(
    folder: Folder, entries: list[Entry], declared: dict[str, list[Path]], source: object
) -> list[Entry]:
    """`declared` has the folders, annotation files and lists of each split.

    An entry in none of them keeps its own split, and is left out if that one is declared.
    """
    by_key = _by_key(entries)
    documents = {entry.document for entry in entries}
    places: dict[tuple[str, ...], str] = {}
    listed: dict[int, list[str]] = {}
    for split in filter(declared.__contains__, SPLITS):
        for path in declared[split]:
            if path.is_dir() or path in documents:
                places.setdefault(path.parts, split)
                continue
            for key in read_split_list(folder, path, by_key, strict=split != "test"):
                for entry in by_key[key]:
                    listed.setdefault(id(entry), []).append(split)
    divided = []
    for entry in entries:
        paths = [file.parts for file in (entry.document, *entry.files) if file]
        above = (p[:depth] for p in paths for depth in range(len(p), -1, -1))
        placed = next(([places[parts]] for parts in above if parts in places), [])
        if splits := listed.get(id(entry)) or placed:
            divided += [replace(entry, split=split) for split in dict.fromkeys(splits)]
        elif (entry.split or "train") not in declared:
            divided.append(entry)
        else:
            folder.pass_over(entry.files, f"Files in no split of {source} are left out")
    return divided


def _by_key(entries: list[Entry]) -> dict[str, list[Entry]]:
    """What a list may call entries: their folder, a file's name that no other has, or a path."""
    entries = sorted(entries, key=lambda entry: entry.split != "test")  # so that others win
    parts = {id(entry): class_key(entry.name).split("/") for entry in entries}
    by_folder = grouped(entries, lambda entry: "".join(parts[id(entry)][-2:-1]))
    stems = grouped(entries, lambda entry: parts[id(entry)][-1])
    return (
        {name: found for name, found in by_folder.items() if name and len(by_folder) > 1}
        | {stem: found for stem, found in stems.items() if len(found) == 1}
        | {class_key(entry.name): [entry] for entry in entries}
        | {class_key(f"{entry.split}/{entry.name}"): [entry] for entry in entries if entry.split}
    )


def read_split_list(
    folder: Folder, path: Path, known: Container[str], *, strict: bool = True
) -> list[str]:
    """The `class_key` of each image in a list of names or paths, if it is `known`."""
    folder.use(path)
    keys, unknown = [], []
    for index, (number, line) in enumerate(read_lines(path)):
        if key := _key_in(line, known):
            keys.append(key)
        elif index or path.suffix.lower() != ".csv":  # the first row has the headings
            unknown.append((number, line))
    if unknown and strict and folder.config.without_labels != "skip":
        number, line = unknown[0]
        folder.findings.problems.append(
            f"{path}, line {number}: no image with labels is called "
            f"{some(repr(line) for _, line in unknown)}. "
            + ("A list holds names, not positions." if line.isdecimal() else "Add or drop it.")
        )
    return list(dict.fromkeys(keys))


def _key_in(line: str, known: Container[str]) -> str | None:
    return next((key for key in _candidate_keys(line) if key in known), None)


def _candidate_keys(line: str) -> Iterator[str]:
    for text in (line, line.split()[0], line.split(",")[0]):  # the mask's path may follow
        yield class_key(text)
        path = PureWindowsPath(text.strip('"'))
        parts = [*path.parts[:-1], path.stem if is_image(Path(path.name)) else path.name]
        yield from (class_key("/".join(parts[start:])) for start in range(len(parts)))


def _find_lists(folder: Folder, entries: list[Entry]) -> dict[str, list[Path]]:
    """train.txt and val.txt, and other files that mention a split and list these images."""
    files = [f for f in folder.with_suffix(*_LIST_SUFFIXES) if SPLIT_WORD.search(f.stem)]
    if not files:
        return {}
    known, labels = _by_key(entries), {file for entry in entries for file in entry.files}
    has_splits = any(entry.split for entry in entries)

    def is_list(file: Path) -> bool:
        if file in labels or file in folder.accounted:
            return False
        if _USUAL_LIST.fullmatch(file.name) and not has_splits:
            return True
        try:
            lines = read_lines(file)[:50]
        except ForesegError:
            return False
        return 2 * sum(bool(_key_in(line, known)) for _, line in lines) >= len(lines) > 0

    found = grouped(filter(is_list, files), lambda file: split_in(file.stem))
    together = [file for file in found.pop("", []) if "train" in tags(file.stem)]  # trainval.txt
    if together and not found.keys() & {"train", "val"}:
        found["train"] = together
    usual = {s: [f for f in fs if _USUAL_LIST.fullmatch(f.name)] for s, fs in found.items()}
    if found.keys() <= {"train"} and (has_splits or not usual.get("train")):
        return {}
    lists = {split: usual[split] or files for split, files in found.items()}
    several = max(map(len, lists.values()))
    if any(len(files) > 1 and not usual[split] for split, files in lists.items()):
        choices = [
            {split: folder.relative(files[n % len(files)]) for split, files in lists.items()}
            for n in range(min(several, 12))
        ]
        readings = {", ".join(choice.values()): {"splits": choice} for choice in choices}
        raise folder.ask("it has several lists for one split.", readings)
    return lists


def _divide_by_table(folder: Folder, entries: list[Entry]) -> list[Entry]:
    """By a file that gives most images their split, such as metadata.csv or splits.json."""
    files = [f for f in folder.with_suffix(".csv", ".tsv", ".json") if f not in folder.accounted]
    if not 0 < len(files) <= _MAX_TABLES:
        return []
    by_key, tables = _by_key(entries), {}
    for file in files:
        with suppress(ForesegError):  # it is reported as unused
            splits = _read_table(file, by_key)
            if len(set(splits.values())) > 1 and 2 * len(splits) > len(entries):
                tables[file] = splits
    if not tables:
        return []
    (file, splits), *others = tables.items()
    if rival := next((other for other, found in others if found != splits), None):
        raise ForesegError(f"{file} and {rival} divide the images differently. Keep one.")
    folder.use(*tables)
    folder.findings.assumptions.append(f"The splits are taken from {folder.relative(file)}.")
    left_out = (own for entry in entries if id(entry) not in splits for own in entry.files)
    folder.pass_over(left_out, f"Files in no split of {file.name} are left out")
    return [replace(entry, split=splits[id(entry)]) for entry in entries if id(entry) in splits]


def _read_table(file: Path, by_key: dict[str, list[Entry]]) -> dict[int, str]:
    """The split of each entry, by its `id`, from the column that names the most of them."""
    if file.suffix.lower() != ".json":
        rows = [re.split(r'[" ]*[,;\t][" ]*', line.strip('"')) for _, line in read_lines(file)]
    elif contains_any(file, b'"train') and isinstance(content := read_json(file), dict):
        lists = {split: names for split, names in content.items() if isinstance(names, list)}
        rows = [[split, str(name)] for split, names in lists.items() for name in names]
    else:
        return {}
    columns: dict[int, dict[int, str]] = defaultdict(dict)
    for row in rows:
        if split := next(filter(SPLIT_WORD.fullmatch, row), ""):
            for column, cell in enumerate(row):
                if cell.strip() and cell != split and (key := _key_in(cell, by_key)):
                    columns[column] |= dict.fromkeys(map(id, by_key[key]), split_in(split))
    # Of equals, a column of numbers loses: it may only count the rows.
    texts = Counter(n for row in rows for n, cell in enumerate(row) if not cell.isdecimal())
    return columns[max(columns, key=lambda n: (len(columns[n]), texts[n]), default=0)]


def _check_not_pooled(folder: Folder, entries: list[Entry]) -> None:
    """Ask, rather than train on images that may have been set aside."""
    own = {_origin(folder, entry): entry.split for entry in entries}
    if len(own) < 2 or all(own.values()):
        return
    hinted = {
        path: split or split_in(_SHORT_TRAIN.sub("_train", path)) for path, split in own.items()
    }
    if "train" in hinted.values():
        hinted = {path: split or "val" for path, split in hinted.items()}
    elif "val" not in hinted.values():
        return
    if all(hinted[path] in ("", "train") for path, split in own.items() if not split):
        return

    def reading(splits: dict[str, str]) -> dict[str, object]:
        return {"splits": grouped(splits, lambda path: splits[path] or "train")}

    doubtful = some(path for path, split in own.items() if not split and hinted[path] != "train")
    raise folder.ask(
        f"it is unclear whether {doubtful} is for training.",
        {"it is set aside for scoring": reading(hinted), "it is trained on": reading(own)},
    )


def _origin(folder: Folder, entry: Entry) -> str:
    """The annotation file, or the outermost folder that sets an entry apart from others."""
    if entry.document:
        return folder.relative(entry.document)
    folders = folder.folders(entry.files[0]) if entry.files else ()
    for depth, split in enumerate(folder.splits_in(folders)):
        if depth >= len(folder.common_folders) and (split or not folder.tags(folders[depth])):
            return "/".join(folders[: depth + 1])
    return "/".join(folders) or "."

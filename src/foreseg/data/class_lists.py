"""Reading class lists: classes.txt, CSV tables and CVAT's label maps."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from foreseg.data.disk import read_lines
from foreseg.data.limits import MAX_TABLE_BYTES
from foreseg.data.names import COLOUR, VOID_NAME, LabelMap, class_key, colour_code, is_background
from foreseg.errors import ForesegError

CLASS_LISTS = (
    "classes.txt",
    "classes.txt.txt",  # what Windows makes of "classes.txt" while it hides extensions
    "classes.csv",
    "_classes.csv",
    "class_dict.csv",
    "class_names.txt",
    "label_names.txt",
    "labelmap.txt",
    "label_colors.txt",
    "labels.txt",
    "obj.names",
)

_HEADINGS = {
    "name": r"(class|label|category)?[ _]?names?|class(es)?|labels?|category",
    "id": r"(class|label|pixel)?[ _]?(id|idx|index|value)",
    "red": "r|red",
    "green": "g|green",
    "blue": "b|blue",
    "colour": r"((hex|rgb)[ _]?)?colou?r([ _]?(hex|rgb|code))?|hex|rgb",
}
_ID, _NAME, _GAP = r"(?P<id>-?\d{1,9})", r"(?P<name>.+?)", r"(?:\s*[:,;=]\s*|[.)]?\s+)"
_RGB = r"(?P<colour>#[0-9a-fA-F]{6}|[(\[]?\d{1,3}[,\s]+\d{1,3}[,\s]+\d{1,3}[)\]]?)"
_CVAT = re.compile(rf"{_NAME}:\s*(?:{_RGB}\s*(?::.*)?|::)")
_COLOUR_FIRST = re.compile(_RGB + _GAP + _NAME)
_NUMBERED = re.compile(_ID + _GAP + _NAME)
_ID_LAST = re.compile(_NAME + _GAP + _ID)
_LONGEST_LINE = 1000
_LINE_FORMS = (
    _CVAT,
    re.compile(_ID + _GAP + _RGB + _GAP + _NAME),
    _COLOUR_FIRST,
    re.compile(_ID + _GAP + _NAME + _GAP + _RGB),
    re.compile(_NAME + _GAP + _RGB),
    _NUMBERED,
    _ID_LAST,
)
"""A list without headings has the first of these that fits all its lines, or else bare names."""

NumberedLines = list[tuple[int, str]]


def find_class_lists(files: list[Path], names_are_given: bool) -> list[Path]:
    """Those with a usual name, most usual first. Without any, the tables that read as one."""
    if usual := [file for file in files if file.name.lower() in CLASS_LISTS]:
        return sorted(usual, key=lambda file: CLASS_LISTS.index(file.name.lower()))

    def is_class_list(file: Path) -> bool:
        is_called_so = re.search("class|label|categor|colou?r", file.stem, re.IGNORECASE)
        try:
            names = read_class_list(file).names if is_called_so or file in tables else ()
        except ForesegError:
            return False
        has_background = any(is_background(name) for _, name in names)
        has_colours = any(code >= COLOUR for code, _ in names)
        return has_colours or (has_background and not names_are_given)

    tables = {file for file in files if file.suffix.lower() == ".csv"}
    return list(filter(is_class_list, files))


def read_class_list(path: Path) -> LabelMap:
    """A table with headings, or a line for each class: its name, and perhaps its id and colour."""
    lines = read_lines(path, MAX_TABLE_BYTES)
    label_map = _read_table(path, lines) or _read_list(path, lines)
    if not label_map.names:
        raise ForesegError(f"{path}: lists no classes. Write one name a line, background first.")
    return label_map


def _read_list(path: Path, lines: NumberedLines) -> LabelMap:
    texts = [text for _, text in lines]
    if len(texts) > 1 and _is_heading(path, *texts[:2]):
        del texts[0]
    if codes := _read_forms(path, texts):
        return LabelMap.of(path, codes)
    if any(text.endswith("::") or _CVAT.fullmatch(text) for text in texts):
        number, text = next(line for line in lines if not _CVAT.fullmatch(line[1]))
        raise ForesegError(f"{path}, line {number}: {text!r} is not `name:red,green,blue::`.")
    if path.suffix.lower() == ".csv" and any(re.search("[,;\t]", text) for text in texts):
        raise ForesegError(f"{path}: has no headings. Make its first line `id,name`.")
    if len(texts) == 1:
        texts = [name.strip() for name in texts[0].split(",")]
    if texts[:1] == [VOID_NAME]:  # LabelMe's list counts from -1
        return LabelMap.of(path, enumerate(texts, start=-1))
    return LabelMap.in_order(path, texts)


def _is_heading(path: Path, first: str, second: str) -> bool:
    """Outside a CSV file, a first line such as `label` may well be a class."""
    may_be_class = path.suffix.lower() != ".csv" and class_key(first) in ("label", "name")
    is_start = is_background(second) or _NUMBERED.fullmatch(second[:_LONGEST_LINE])
    return bool(
        re.fullmatch(_HEADINGS["name"], class_key(first)) and (is_start or not may_be_class)
    )


def _read_forms(path: Path, texts: list[str]) -> list[tuple[int, str]]:
    """The ids and colours in lines that all have the same of `_LINE_FORMS`."""
    for form in _LINE_FORMS if 0 < max(map(len, texts), default=0) <= _LONGEST_LINE else ():
        if not all(map(form.fullmatch, texts)):
            continue
        rows = [match.groupdict() for match in map(form.fullmatch, texts) if match]
        # "zone 1" and "zone 2" are names, unless the background has a number too.
        has_background = any(is_background(row["name"]) for row in rows)
        if form is not _ID_LAST or has_background or all(re.search("[:,;=\t]", t) for t in texts):
            is_in_order = form in (_CVAT, _COLOUR_FIRST) or is_background(rows[0]["name"])
            return list(_codes(path, rows, is_in_order))
    return []


def _codes(path: Path, rows: list[dict[str, str]], is_in_order: bool) -> Iterator[tuple[int, str]]:
    for index, row in enumerate(rows):
        name = row["name"].strip()
        if "id" in row or is_in_order:
            yield int(row.get("id", index)), name
        if colour := row.get("colour"):
            if (code := parse_colour(colour)) is None:
                raise ForesegError(f"{path}: the colour of {name!r}, {colour}, goes beyond 255.")
            yield code, name


def _read_table(path: Path, lines: NumberedLines) -> LabelMap | None:
    for start, (_, text) in enumerate(lines[:10], start=1):  # a title may come first
        for delimiter in ",;\t":
            columns = {
                key: column
                for column, cell in enumerate(_cells(text, delimiter))
                for key, heading in _HEADINGS.items()
                if re.fullmatch(heading, class_key(cell))
            }
            if "name" in columns and len(columns) > 1:
                return LabelMap.of(path, _read_rows(path, lines[start:], delimiter, columns))
    return None


def _read_rows(
    path: Path, lines: NumberedLines, delimiter: str, columns: dict[str, int]
) -> Iterator[tuple[int, str]]:
    for number, text in lines:
        if not any(cells := _cells(text, delimiter)):
            continue
        try:
            row = {key: cells[column] for key, column in columns.items()}
            if "id" in row:
                yield _parse_int(row["id"]), row["name"]
            if row.keys() & {"red", "green", "blue"}:
                colour = (_parse_int(row[channel]) for channel in ("red", "green", "blue"))
                yield colour_code(*colour), row["name"]
            elif "colour" in row:
                if code := parse_colour(row["colour"]) or parse_colour(f"#{row['colour']}"):
                    yield code, row["name"]
                elif "id" not in row:
                    raise ValueError(row["colour"])
        except (LookupError, ValueError) as error:
            raise ForesegError(
                f"{path}, line {number}: {text!r} does not fit the headings. An id is a whole "
                "number, red, green and blue run from 0 to 255, and a colour is like #fa3253."
            ) from error


def _cells(text: str, delimiter: str) -> list[str]:
    rows = csv.reader([text[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(rows)]


def _parse_int(text: str) -> int:
    return int(re.sub(r"[.,]00?$", "", text))  # a spreadsheet may write 3 as 3.0


def parse_colour(text: str) -> int | None:
    if match := re.fullmatch(r"#([0-9a-fA-F]{6})", text):
        return colour_code(*bytes.fromhex(match[1]))
    match = re.fullmatch(r"[(\[]?(\d{1,3})[,\s]+(\d{1,3})[,\s]+(\d{1,3})[)\]]?", text)
    if match and max(levels := [int(level) for level in match.groups()]) <= 255:
        return colour_code(*levels)
    return None

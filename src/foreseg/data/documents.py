"""JSON and YAML files, checked against the shape that a reader expects."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from foreseg.data.disk import read_text
from foreseg.data.findings import some
from foreseg.data.limits import MAX_TABLE_BYTES
from foreseg.errors import ForesegError

Model = TypeVar("Model", bound=BaseModel)


class _TextLoader(yaml.BaseLoader):
    """Keeps scalars as text, so that a class may be called `no` or `007`, and keys unique."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            [(key, _)] = Counter(key.value for key, _ in node.value).most_common(1)
            raise yaml.MarkedYAMLError(None, None, f"{key!r} is given twice", node.start_mark)
        return mapping


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path, MAX_TABLE_BYTES), _TextLoader) or {}
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ForesegError(f"{path}{line}: is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ForesegError(f"{path}: is not valid YAML: {error}.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ForesegError(
            f"{path}: is truncated or not valid JSON ({error}). Export it again."
        ) from error


def validated(model: type[Model], content: Any, where: object) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        faults = [_fault(model, fault) for fault in error.errors(include_input=False)]
        raise ForesegError(f"{where}: {some(dict.fromkeys(faults), 5)}.") from error


def _fault(model: type[BaseModel], fault: Any) -> str:
    # Pydantic names the branches of a union, such as "list[str]", as if they were keys.
    place = ".".join(str(key) for key in fault["loc"] if "[" not in str(key)) or "the top level"
    if fault["type"] == "extra_forbidden":
        return f"`{place}` is not a key (the keys are {' '.join(model.model_fields)})"
    if fault["type"] == "missing":
        return f"`{place}` is missing"
    if fault["type"] == "string_pattern_mismatch":
        return f"`{place}` is empty"
    if fault["type"] in {"model_type", "dataclass_type"}:
        return f"`{place}` should hold keys and values"
    return f"`{place}` {fault['msg'].removeprefix('Input ')}"

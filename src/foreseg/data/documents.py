"""JSON and YAML files, validated against a reader's Pydantic schema."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from foreseg.data.disk import read_text
from foreseg.data.findings import some
from foreseg.data.limits import MAX_TABLE_BYTES
from foreseg.errors import ForesegError

Schema = TypeVar("Schema", bound=BaseModel)

_BARE_PATTERN = re.compile(r"""^(images|masks): [^"'\n]*[{*]""", re.MULTILINE)


class _TextLoader(yaml.BaseLoader):
    """Keeps scalars as text, so that a class may be called `no` or `007`, and keys unique."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            [(key, _)] = Counter(key.value for key, _ in node.value).most_common(1)
            raise yaml.MarkedYAMLError(None, None, f"{key!r} is given twice", node.start_mark)
        return mapping


def read_yaml(path: Path) -> Any:
    text = read_text(path, MAX_TABLE_BYTES)
    try:
        return yaml.load(text, _TextLoader) or {}
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = ' Put patterns in quotes, as in "{id}.png".' if _BARE_PATTERN.search(text) else ""
        raise ForesegError(f"{path}{line}: is not valid YAML: {error.problem}.{advice}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ForesegError(f"{path}: is not valid YAML: {error}.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ForesegError(
            f"{path}: is truncated or not valid JSON ({error}). Export it again."
        ) from error


def validated(schema: type[Schema], content: Any, where: object) -> Schema:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        faults = [_fault(schema, fault) for fault in error.errors(include_input=False)]
        raise ForesegError(f"{where}: {some(dict.fromkeys(faults), 5)}.") from error


def _fault(schema: type[BaseModel], fault: Any) -> str:
    """Plainer than `validation_faults`: it lists the valid keys and names no Python class."""
    # Pydantic names the branches of a union, such as "list[str]", as if they were keys.
    path = ".".join(str(key) for key in fault["loc"] if "[" not in str(key)) or "the top level"
    wordings = {
        "extra_forbidden": f"is not a key (the keys are {' '.join(schema.model_fields)})",
        "missing": "is missing",
        "string_pattern_mismatch": "is empty",
        "model_type": "should hold keys and values",
    }
    return f"`{path}` {wordings.get(fault['type'], fault['msg'].removeprefix('Input '))}"

"""Named tensors on disk: safetensors with a checksum, which detects corruption."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from foreseg.errors import ForesegError
from foreseg.runtime.files import write_file


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_file(path, tensor_file(tensors), durable=True)


def tensor_file(tensors: Mapping[str, Tensor]) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return save(plain, {"crc32": checksum(plain)})


def load_tensors(path: Path, remedy: str, expected: str | None = None) -> dict[str, Tensor]:
    """The tensors in `path`, or an error that ends in `remedy`. `expected` is their `checksum`."""
    try:
        with safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in names}
    except (OSError, SafetensorError) as error:
        raise ForesegError(f"{path} is missing or damaged ({error}). {remedy}") from error
    if metadata.get("crc32") != checksum(tensors):
        raise ForesegError(f"{path} is damaged: its checksum does not match. {remedy}")
    if expected not in (None, metadata["crc32"]):
        raise ForesegError(f"{path} does not belong with the files beside it. {remedy}")
    return tensors


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, named without it."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def pack_json(values: Any) -> Tensor:
    """Plain values as a tensor, so that they are saved and checked with the others."""
    return torch.frombuffer(bytearray(json.dumps(values), "utf-8"), dtype=torch.uint8)


def unpack_json(packed: Tensor) -> Any:
    return json.loads(packed.numpy().tobytes())


def checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(tensors[name].cpu().flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"

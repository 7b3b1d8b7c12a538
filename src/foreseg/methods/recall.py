"""RECALL: "Replay-based Continual Learning in Semantic Segmentation" (ICCV 2021)."""

import copy
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from foreseg.data import (
    BACKGROUND,
    IGNORE,
    Mask,
    RgbImage,
    Sample,
    class_key,
    find_images,
    read_image,
)
from foreseg.data.resizing import resize_image, within
from foreseg.engine.batches import Batch, Batches
from foreseg.engine.inference import Predictor
from foreseg.engine.loop import MAIN, fit
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.losses.upsampling import best_class, upsampled_labels
from foreseg.methods.base import Tensors
from foreseg.methods.finetune import plain_losses
from foreseg.methods.looping import Stage
from foreseg.methods.parts.new_rows import grow_rows
from foreseg.methods.parts.published import ComparedSettings, published_defaults
from foreseg.methods.student import Student
from foreseg.networks.base import FrozenCopy
from foreseg.networks.deeplab import DeepLab
from foreseg.runtime import distributed
from foreseg.runtime.tensor_files import under
from foreseg.settings import Scope

PUBLISHED_ITERATIONS = 1500
"""For each new class."""
HELPER_LENGTH, HELPER_LR = 2 / 3, 0.4
"""A helper decoder's iterations and learning rate, as shares of the main stage's."""


class RecallSettings(ComparedSettings):
    replay: Annotated[str | None, Scope.LATER, Scope.FOLDER] = None
    """A folder with a subfolder of unlabelled images for each old class, named as the class is."""


class Recall(Student):
    """On a fixed backbone, replays external images, which each step's helper decoder labels.

    The state has, for each helper, its weights and the class `ids` of its outputs.
    """

    name = "recall"
    schema = RecallSettings
    needs = DeepLab
    settings: RecallSettings

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        return published_defaults(preset) | {"later_lr": 5e-4, "freeze_norm": True}

    @classmethod
    def schedule(cls, settings: RecallSettings, step: Step) -> dict[str, int]:
        main = super().schedule(settings, step)[MAIN]
        if step.is_first:
            return {MAIN: main}
        if settings.has_published_length(step):
            main = PUBLISHED_ITERATIONS * len(step.labelled)
        return {"helper": max(1, round(HELPER_LENGTH * main)), MAIN: main}

    @classmethod
    def check(cls, settings: RecallSettings, step: Step) -> None:
        if not step.is_first:
            _replay_files(settings, step)

    def learn(self, state: Tensors) -> dict[str, Tensors]:
        settings, step = self.settings, self.step
        if step.is_first:
            return super().learn(state)
        state = state or _helper_state(0, self.network, list(range(step.old_classes)))
        helper, own = _Helper(self), Batches(replace(step, memory=()), settings, {})
        iterations = self.schedule(settings, step)["helper"]
        fit(helper, own, iterations, HELPER_LR * settings.later_lr, "helper")

        self.step = replace(step, memory=(*step.memory, *self._replay(state)))
        batches = self.prepare(state)
        fit(self, batches, self.schedule(settings, step)[MAIN], settings.later_lr)
        state = state | _helper_state(
            len(_helpers(state)), helper.network, [BACKGROUND, *step.labelled]
        )
        return self.remember(Batches(step, settings, {}), state)

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        super().begin_step(batches, state)
        self.network.backbone.requires_grad_(self.step.is_first)

    def later_losses(self, batch: Batch) -> Tensors:
        stages = self.teacher.network.encode(batch.images)
        with self.step.hardware.autocast():
            logits = self.network.read_out(stages).logits
        teacher_logits = self.teacher.network.read_out(stages).logits
        pseudo = upsampled_labels(best_class, teacher_logits, batch.labels.shape[1:])
        inpainted = (batch.labels == BACKGROUND) & ~batch.replayed[:, None, None]
        return plain_losses(logits, torch.where(inpainted, pseudo, batch.labels))

    def lr_share(self, progress: float) -> float:
        share = super().lr_share(progress)
        return share if self.step.is_first else 0.01 + 0.99 * share

    def _replay(self, state: Tensors) -> Iterator[Sample]:
        """The external images, each labelled by the helper of the step that labelled its class."""
        files, network = _replay_files(self.settings, self.step), copy.deepcopy(self.network)
        read = partial(_read_within, longest=self.settings.image_size)
        for helper in reversed(_helpers(state)):
            ids = helper.pop("ids").numpy().astype(np.int16)
            paths = [path for index in ids.tolist() for path in files.pop(index, [])]
            network.set_rows(network.rows.new_zeros(len(ids), network.rows.shape[1]))
            network.load_state_dict(network.state_dict() | helper)

            def pack(path: Path, mask: Mask, ids: Mask = ids) -> tuple[Path, tuple, bytes]:
                return path, mask.shape, zlib.compress(ids[mask].tobytes())

            mine = list(Predictor(network, self.step.hardware).map(paths, read, pack))
            for path, shape, content in sorted(
                item for theirs in distributed.gather(mine) for item in theirs
            ):
                image, mask = partial(read, path), partial(_unpack, shape, content)
                yield Sample(str(path), image, mask, frozenset(), "", "")


class _Helper(Stage):
    """A decoder for the background and the step's own classes."""

    output_of: Tensor
    """The helper's output for each class id, and last for `IGNORE`."""

    def __init__(self, main: Recall) -> None:
        step = main.step
        super().__init__(copy.deepcopy(main.network), main.settings, step)
        self.encoder = FrozenCopy(main.network, step.hardware).network.encode
        self.network.backbone.requires_grad_(False)
        self.network.set_rows(grow_rows(self.network.rows[:1], 1 + len(step.labelled), "mib"))
        outputs = torch.tensor([BACKGROUND] * step.classes + [IGNORE])
        outputs[list(step.labelled)] = 1 + torch.arange(len(step.labelled))
        self.register_buffer("output_of", outputs, persistent=False)

    def forward(self, batch: Batch) -> Tensors:
        stages = self.encoder(batch.images)
        with self.step.hardware.autocast():
            logits = self.network.read_out(stages).logits
        return plain_losses(logits, self.output_of[batch.labels])

    def networks(self) -> list[nn.Module]:
        return []


def _helper_state(number: int, network: DeepLab, ids: list[int]) -> Tensors:
    decoder = {k: v for k, v in network.state_dict().items() if k.startswith(("head", "class"))}
    return {f"{number}.{k}": v.clone() for k, v in (decoder | {"ids": torch.tensor(ids)}).items()}


def _helpers(state: Tensors) -> list[Tensors]:
    return [under(f"{n}.", state) for n in range(sum(name.endswith(".ids") for name in state))]


def _replay_files(settings: RecallSettings, step: Step) -> dict[int, list[Path]]:
    if settings.replay is None:
        raise ForesegError(
            "recall replays images of the old classes. Give --set replay=FOLDER, with a subfolder "
            f"of unlabelled images for each class, such as FOLDER/{step.names[1]}."
        )
    folders = {class_key(path.name): path for path in Path(settings.replay).glob("*/")}
    keys = {index: class_key(step.names[index]) for index in range(1, step.old_classes)}
    files = {
        index: find_images(folders[key]) if key in folders else [] for index, key in keys.items()
    }
    if missing := [step.names[index] for index, paths in files.items() if not paths]:
        raise ForesegError(f"{settings.replay} has no folder of images for {', '.join(missing)}.")
    return files


def _read_within(path: Path, longest: int) -> RgbImage:
    image = read_image(path)
    return resize_image(image, within(image.shape, longest))


def _unpack(shape: tuple[int, ...], content: bytes) -> Mask:
    return np.frombuffer(zlib.decompress(content), np.int16).reshape(shape)

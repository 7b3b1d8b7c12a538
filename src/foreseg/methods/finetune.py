"""Plain cross-entropy: fine-tuning is the lower bound, and joint training the upper bound."""

from torch import Tensor

from foreseg.data.sample import IGNORE
from foreseg.engine.batches import Batch
from foreseg.losses.pixel import cross_entropy, mean_factor
from foreseg.losses.upsampling import upsampled_losses
from foreseg.methods.base import Tensors
from foreseg.methods.looping import LoopMethod


class Finetune(LoopMethod):
    """Trains on each step's labels alone, and so shows catastrophic forgetting."""

    name = "finetune"

    def forward(self, batch: Batch) -> Tensors:
        return plain_losses(self.outputs(batch).logits, batch.labels)


class Joint(Finetune):
    """Learns all classes in one step, from full labels."""

    name = "joint"
    continual = False


def plain_losses(logits: Tensor, labels: Tensor) -> Tensors:
    """{"ce": the mean cross-entropy of `logits`, upsampled to `labels`, over labelled pixels}."""
    return upsampled_losses(_pixel_losses, logits, labels, ce_factor=mean_factor(labels != IGNORE))


def _pixel_losses(logits: Tensor, labels: Tensor, *, ce_factor: Tensor) -> Tensors:
    return {"ce": ce_factor * cross_entropy(logits, labels)}

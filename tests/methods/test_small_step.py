"""How far one update moves each part of the network, under the settings that scale it."""

import math
from dataclasses import replace

import pytest
import torch
from tiny import begun, tensors_of, tiny

from foreseg.data.scenario import with_classes
from foreseg.engine.loop import TrainIteration, seed_torch
from foreseg.testing.tiny import some_scenes, trainer_of


@pytest.fixture
def speed(first_model, tmp_path):
    """For the backbone and then each classifier row: the update, over the plain gradient step."""

    def measure(method, **changes):
        settings = tiny(method, weight_decay=0, **changes)
        learner, batches = begun(settings, some_scenes(), tmp_path, first_model(method), [4])
        update, padded = TrainIteration(learner, batches), next(batches.training(range(1)))
        network = learner.network
        weights = next(network.backbone.parameters()), network.classifier.weight
        copies = [weight.detach().clone().requires_grad_() for weight in weights]  # with no hooks
        names = {weight: name for name, weight in learner.named_parameters()}
        swapped = {names[weight]: copy for weight, copy in zip(weights, copies, strict=True)}
        seed_torch(0)
        losses = torch.func.functional_call(learner, swapped, batches.crop(padded))
        gradients = torch.autograd.grad(sum(losses.values()), copies)
        update.set_lr(100.0)
        seed_torch(0)
        update(padded)
        backbone, rows = ((w - c) / 100 for w, c in zip(weights, copies, strict=True))
        by_row = rows.flatten(1).norm(dim=1) / gradients[1].flatten(1).norm(dim=1)
        return [(backbone.norm() / gradients[0].norm()).item(), *by_row.tolist()]

    return measure


@pytest.mark.parametrize("method", ["finetune", "mib"])
def test_classifier_lr_factor_scales_the_classifier_alone(speed, method):
    assert speed(method, classifier_lr_factor=3) == pytest.approx([1, 3, 3, 3, 3, 3], rel=0.01)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        *((method, {}) for method in ("finetune", "baseline", "ilt", "mib", "plop")),
        *(("prelearn", {"bank_batches": 0, "init": init}) for init in ("auxiliary", "mib")),
    ],
)
def test_a_small_step_trains_its_own_rows_faster_and_the_rest_slower(speed, method, changes):
    """The step has 12 images, which is half of 1.5 times the first step's 16."""
    expected = [1 / 4, 4, 1 / 4, 1 / 4, 1 / 4, 4]
    assert speed(method, ample_share=1.5, **changes) == pytest.approx(expected, rel=0.01)


def test_clipping_the_features_does_not_slow_the_classifier(speed):
    backbone, *rows = speed("ilt", feature_weight=1e9, freeze_norm=False, max_gradient_norm=1e3)
    assert backbone < 0.01
    assert rows == pytest.approx([1] * 5, rel=0.01)


@pytest.mark.parametrize(
    ("method", "changes", "shift"),
    [
        ("mib", {}, math.log(4)),
        ("ssul", {}, math.log(4)),
        ("prelearn", {"init": "mib"}, math.log(4)),
        ("prelearn", {"max_prior_shift": 1}, 1),
        ("mib", {"memory": 2}, 0),
    ],
)
def test_a_new_class_s_bias_is_lowered_by_its_enrichment(
    method, changes, shift, first_model, tmp_path
):
    """The step has 4 images that were chosen for the class, where the first had 16."""
    split = some_scenes()
    few = replace(split, samples=with_classes([4], split.samples)[:4])
    shifted, plain = (
        tensors_of(trainer_of(settings, few, first_model(method), [4]).run(tmp_path / name, "cpu"))
        for name, settings in {
            "shifted": tiny(method, **{"max_prior_shift": 2} | changes),
            "plain": tiny(method, **changes | {"max_prior_shift": 0}),
        }.items()
    )
    changed = torch.cat([(plain[k] - shifted[k]).flatten() for k in plain if "weights." in k])
    assert changed[changed != 0].tolist() == pytest.approx([shift] if shift else [])

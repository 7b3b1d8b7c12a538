import copy

import pytest
import torch
import torch.nn.functional as F
from tiny import begun, tiny

from foreseg.data import IGNORE, open_split
from foreseg.engine.loop import TrainIteration, fit, seed_torch


def test_the_loop_takes_the_steps_of_a_plain_one(scenes, tmp_path):
    learner, batches = begun(tiny("finetune"), open_split(scenes, "train"), tmp_path)
    plain = copy.deepcopy(learner.network).train()
    fit(learner, batches, iterations=4, lr=0.01)

    optimiser = torch.optim.SGD(plain.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimiser, total_iters=4, power=0.9)
    for iteration, batch in enumerate(map(batches.crop, batches.training(range(4)))):
        seed_torch(0, 0, iteration, 1)
        logits = F.interpolate(plain(batch.images).logits, 32, mode="bilinear")
        optimiser.zero_grad()
        F.cross_entropy(logits, batch.labels, ignore_index=IGNORE).backward()
        optimiser.step()
        schedule.step()
    torch.testing.assert_close(
        learner.network.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3
    )


def test_a_later_step_s_features_and_classifier_are_clipped_apart(first_model, scenes, tmp_path):
    settings = tiny("baseline", max_gradient_norm=0.01, weight_decay=0)
    learner, batches = begun(
        settings, open_split(scenes, "train"), tmp_path, first_model("baseline"), [4]
    )
    update = TrainIteration(learner, batches)
    update.set_lr(2.0)
    before = copy.deepcopy(learner.network)
    update(next(batches.training(range(1))))
    moves = {
        name: parameter - before.get_parameter(name)
        for name, parameter in learner.network.named_parameters()
    }
    classifier = [moves.pop(f"classifier.{name}") for name in ("weight", "bias")]
    norms = [torch.nn.utils.get_total_norm(part).item() for part in (classifier, moves.values())]
    assert norms == pytest.approx([0.02, 0.02], rel=1e-3)

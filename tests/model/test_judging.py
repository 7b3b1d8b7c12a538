"""The gate's rules, on masks whose figures can be worked out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny import split_of

from foreseg.methods.parts.codebook import Codebook
from foreseg.methods.parts.ridge.checks import StepChecks
from foreseg.methods.parts.ridge.state import RidgeState
from foreseg.model.judging import Judge
from foreseg.model.tally import Tally
from foreseg.model.trials import Trial

NAMES = "background", "cat", "cow", "owl", "calf"
CAT, COW, OWL, CALF = 1, 2, 3, 4


def judge(images, labelled=(CALF,), trained=(), carved=None, mistakes=(), remembered=None):
    """Each image is three masks: the labels, and the predictions before and after."""
    tally = Tally(len(NAMES), CALF, carved or {}, mistakes=mistakes)
    for masks in images:
        truth, before, after = (np.atleast_2d(np.array(mask, np.int16)) for mask in masks)
        [sample] = split_of(NAMES[1:], [(np.zeros((*truth.shape, 3), np.uint8), truth)]).samples
        tally.add(Trial(sample, before, after, frozenset(labelled), frozenset(trained)))
    return Judge(NAMES, tally, [CALF], remembered or {})


def row(*runs):
    """1,000 pixels: runs of (class, length), and then background."""
    pixels = [c for c, length in runs for _ in range(length)]
    return pixels + [0] * (1000 - len(pixels))


WORKED = (
    [1, 1, 1, 1, 0, 4, 4, 4, 0, 0],
    [1, 1, 1, 1, 2, 2, 2, 2, 0, 0],
    [1, 1, 1, 0, 2, 4, 4, 4, 4, 0],
)
LEARNED = row((CALF, 100)), row(), row((CALF, 100))


def test_iou_where_there_are_labels_and_the_share_lost_where_not():
    found = judge([WORKED], labelled=(CAT, CALF))
    cat, cow, owl, calf = found.classes.values()
    assert (cat.iou_before, cat.iou, cat.drop, cat.lost_to) == (100, 75, 25, {"background": 25})
    assert (cow.iou, cow.drop, cow.lost_to) == (None, pytest.approx(75, abs=0.5), {"calf": 75})
    assert (calf.iou, calf.precision, calf.recall, calf.drop) == (75, 75, 100, None)
    assert (owl.drop, found.unjudged) == (None, [OWL])
    blamed = [[text.split()[0] for text in found.problems(limit, None)] for limit in (10, 25, 80)]
    assert blamed == [["cat", "cow"], ["cow"], []]


def test_a_declared_carving_costs_nothing():
    found = judge([WORKED], carved={CALF: COW})
    assert (found.classes[COW].drop, found.classes[COW].objects_lost) == (0, 0)


def test_what_the_parent_mistook_for_an_old_class_is_no_sign_of_that_class():
    found = judge([WORKED], mistakes={(COW, CALF)})
    assert found.unjudged == [COW, OWL]


@pytest.mark.parametrize("size", [4, 14])
def test_a_small_class_that_loses_half_its_pixels_fails(size):
    image = row(), row((CAT, 500), (OWL, size)), row((CAT, 500), (OWL, size // 2))
    found = judge([image] * 5 + [LEARNED])
    assert found.classes[OWL].drop == pytest.approx(50, abs=2)
    assert [text.split()[0] for text in found.problems(5, None)] == ["owl"]


@pytest.mark.parametrize(("left", "drop"), [(90, 0), (50, 50)])
def test_a_remembered_class_may_lose_a_little_to_the_background_but_not_half(left, drop):
    found = judge([(row(), row((OWL, 100)), row((OWL, left)))], remembered={OWL: 0})
    assert found.classes[OWL].drop == pytest.approx(drop, abs=0.1)


def test_an_outline_that_shifts_is_no_drop():
    found = judge([(row(), row((OWL, 20)), row((0, 2), (OWL, 20))), LEARNED])
    assert (found.classes[OWL].drop, found.problems(0, None)) == (0, [])


@pytest.mark.parametrize("labelled", [(CALF,), (CAT, CALF)])
def test_one_lost_object_fails_although_the_pooled_drop_is_small(labelled):
    def truth(size):
        return row((CAT, size * (CAT in labelled)))

    door = truth(100), row((CAT, 100)), row((CALF, 87), (CAT, 13))
    wall = truth(900), row((CAT, 900)), row((CAT, 900))
    found = judge([door, wall, wall, wall, LEARNED], labelled)
    assert found.classes[CAT].drop == pytest.approx(100 * 87 / 2800, abs=0.01)
    [problem] = found.problems(5, None)
    assert problem.startswith("cat lost 1 of its 4 objects: calf took 87% of one.")
    assert judge([door, *[wall] * 29, LEARNED], labelled).problems(5, None) == []


def test_a_gate_that_can_judge_no_old_class_fails():
    assert judge([LEARNED]).problems(None, 50) == []
    assert judge([LEARNED]).problems(100, None)[0].startswith("No old class could be judged")


def test_a_class_that_the_images_do_not_show_fails_by_what_the_model_remembers():
    image = row(), row((CAT, 50)), row((CAT, 50))
    [problem] = judge([image, LEARNED], remembered={OWL: 12}).problems(5, None)
    assert problem.startswith("owl dropped by 12.0 points on what the model keeps")


@pytest.mark.parametrize(
    ("count", "trained", "passes"), [(9, (), False), (10, (), True), (10, (OWL,), False)]
)
def test_enough_labelled_images_overrule_what_the_model_remembers(count, trained, passes):
    images = [(row((OWL, 50)),) * 3] * count + [LEARNED]
    found = judge(images, (OWL, CALF), trained, remembered={OWL: 12})
    assert (found.problems(5, None) == []) == passes


@pytest.mark.parametrize(
    ("entries", "drop"),
    [
        ([(3, 3, CAT), (1, 1, COW)], 25),
        ([(3, 3, CAT), (2, 2, COW)], 40),
        ([(1, 1, COW), (1, 1, 0)], 100),
    ],
)
def test_the_remembered_drop_is_the_area_of_the_entries_that_go(entries, drop):
    """Each entry is an area, its segments, and the class that it is given. 0 was background."""
    areas, segments, given = torch.tensor(entries).T
    labels, cpu = (given > 0).long(), torch.device("cpu")
    before, after = (RidgeState.load({}, len(entries), classes, cpu) for classes in (2, 3))
    before.sums.targets += 1
    labelled = (areas[:, None] * F.one_hot(labels, 2)).float()
    means, nothing = torch.eye(len(entries)), torch.zeros_like(labelled)
    before.codebook = Codebook(means, areas.float(), segments.float(), labelled, nothing, nothing)

    def votes(classes, count):
        return F.pad(F.one_hot(classes, count), (0, 0, 0, 1))[..., None, None].repeat(1, 1, 4, 4)

    network = SimpleNamespace(votes=votes(given, 3).float())
    checks = StepChecks(before, votes(labels, 2).float(), after, network)
    assert checks.remembered().drops == {CAT: pytest.approx(drop)}


@pytest.mark.parametrize(
    ("truth", "after", "cause"),
    [
        (row((CALF, 20)), row((CALF, 1000)), "IoU is 2.0, under 10. It takes much that is not"),
        (row((CALF, 2)), row(), "fills only 0.20% of an image"),
        (row((CALF, 50)), row((COW, 50)), "still taken for cow"),
        (row((CALF, 50)), row(), "masks may not fit"),
    ],
)
def test_a_class_that_was_not_learned_is_a_problem_with_no_limit_set(truth, after, cause):
    problem, *_ = judge([(truth, row((COW, 50)), after)]).problems(None, None)
    assert problem.startswith("calf was not learned")
    assert cause in problem


def test_training_images_give_no_score_and_can_only_condemn():
    found = judge([LEARNED], trained=(CALF,))
    assert (found.classes[CALF].iou, found.problems(None, None)) == (None, [])
    assert found.problems(None, 1)[0].startswith("There is no estimate of calf's IoU")
    missed = judge([(row((CALF, 100)), row(), row())], trained=(CALF,))
    assert "even in its training images" in missed.problems(None, None)[0]

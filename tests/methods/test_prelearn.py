import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from methods.formulas import assert_losses, full, plain_ce
from tiny import NEW, OLD, begun, tensors_of, tiny

import foreseg
from foreseg.data import IGNORE, open_split
from foreseg.data.augment import WHOLE
from foreseg.losses.contrast import NO_SEGMENT
from foreseg.methods import prelearn
from foreseg.methods.parts.auxiliary import AuxiliaryClassifier
from foreseg.methods.parts.segments import semantic
from foreseg.networks.frozen_vit import FrozenViT, FrozenViTSettings
from foreseg.runtime.tensor_files import under
from foreseg.testing.tiny import some_scenes


@pytest.fixture
def later_step(first_model, scenes, tmp_path):
    def begin(**changes):
        split = open_split(scenes, "train")
        learner, batches = begun(
            tiny("prelearn", **changes), split, tmp_path, first_model("prelearn"), [4, 5]
        )
        return learner, batches, batches.crop(next(batches.training(range(1))))

    return begin


def baseline_losses(learner, batch, teacher, alpha):
    """L_ce and α·L_kd at T = 2, and the pseudo-labels, of which about half are accepted."""
    logits, teacher_logits = full(learner.network, batch), full(teacher, batch).detach()
    entropy = torch.special.entr(teacher_logits.softmax(1)).sum(1) / math.log(4)
    ordered = entropy[batch.labels == 0].sort().values.chunk(3)[1]
    widest = ordered.diff().argmax()  # so that rounding moves no pixel across
    limit = ordered[widest : widest + 2].mean().item()
    learner.baseline_loss.settings = learner.settings.model_copy(update={"max_entropy": limit})
    pseudo = torch.where(entropy <= limit, teacher_logits.argmax(1), IGNORE)
    labels = torch.where(batch.labels == 0, pseudo, batch.labels)
    p, q = (teacher_logits / 2).softmax(1), (logits / 2).softmax(1)
    merged = torch.cat([q[:, :1] + q[:, 4:].sum(1, keepdim=True), q[:, 1:4]], 1)
    kd = 2**2 * -(p * merged.log()).sum(1).mean() / 4
    return {"ce": plain_ce(logits, labels)[labels != IGNORE].mean(), "kd": alpha * kd}, labels


def mean_directions(vectors, ids):
    """Eq. 1, by (image, id), for each id of 0 or more."""
    keys = ((i, s) for i, row in enumerate(ids) for s in row[row >= 0].unique().tolist())
    return {(i, s): F.normalize(vectors[i][ids[i] == s].mean(0), dim=0) for i, s in keys}


def test_the_baseline_s_total_loss(later):
    learner, batch, teacher = later("baseline", one_class_alpha=14, kd_temperature=2)
    assert_losses(learner, batch, baseline_losses(learner, batch, teacher, alpha=14 / 2)[0])


@pytest.mark.parametrize("other_images", [True, False])
def test_the_paper_s_total_loss(later, other_images):
    """Eq. 5, with every pixel as an anchor, and with an earlier batch in the bank."""
    learner, batch, teacher = later(
        "prelearn",
        alpha=3,
        kd_temperature=2,
        beta=0.4,
        tau=0.2,
        anchors=64,
        other_images=other_images,
    )
    expected, labels = baseline_losses(learner, batch, teacher, alpha=3)
    affinity = torch.randint(-1, 5, (4, 8, 8))
    batch = replace(batch, index=torch.arange(4), windows=torch.tensor([WHOLE] * 4))
    learner.selected[:4] = affinity

    def cells(maps):
        return F.interpolate(maps, 8, mode="bilinear").permute(0, 2, 3, 1)

    features = learner.network(batch.images).features
    embeddings, labels = (
        F.normalize(cells(learner.projection(features)), dim=-1),
        labels[:, 2::4, 2::4],
    )
    free = (batch.labels[:, 2::4, 2::4] == 0) & (labels <= 0)
    segments = {"visual": batch.maps["visual"][:, 2::4, 2::4], "affinity": affinity}
    segments = {kind: ids.where(free, -1) for kind, ids in segments.items()}
    classes = mean_directions(embeddings, labels.where(labels > 0, -1))
    for kind, ids in segments.items():
        own = mean_directions(embeddings, ids)
        assert len(own) > 4
        current = torch.stack([*own.values(), *classes.values()])
        prototypes = torch.cat([current, current.detach()])
        terms = []
        for positive, (i, s) in enumerate(own):
            foreign = [j != i for j, _ in own] + [False] * len(classes)
            foreign += [True] * len(own) + [False] * len(classes)
            logits = embeddings[i][ids[i] == s] @ prototypes.T / 0.2
            logits = logits.masked_fill(torch.tensor(foreign) & (not other_images), -torch.inf)
            terms.append(-logits.log_softmax(1)[:, positive])
        expected[kind] = 0.4 * torch.cat(terms).mean()

    auxiliary, pixels, ids = learner.auxiliary, cells(features).detach(), segments["affinity"]
    targets = torch.zeros(4, 8, 8, len(auxiliary.sums))
    for (i, s), vector in mean_directions(F.normalize(pixels, dim=-1), ids).items():
        targets[i, ..., F.cosine_similarity(auxiliary.sums, vector).argmax()] += ids[i] == s
    p = (pixels @ auxiliary.weight.T + auxiliary.bias).sigmoid()
    bce = -(targets * p.log() + (1 - targets) * (1 - p).log()).sum(-1)
    expected["aux"] = bce[(ids >= 0) | (labels > 0)].mean()

    learner.selected[4:8] = affinity
    learner(replace(batch, index=batch.index + 4))  # fills the bank, as if with other images
    assert_losses(learner, batch, expected)


def test_with_every_part_off_it_trains_the_baseline_s_network(scenes, first_model, tmp_path):
    """So the auxiliary classifier, which trains all the same, sends no gradient back."""
    off = tiny("prelearn", visual=False, affinity=False, init="mib")
    first = foreseg.train(scenes, tmp_path / "first", classes=OLD, **off)
    ours = foreseg.add(first, scenes, tmp_path / "ours", classes=NEW)
    theirs = foreseg.add(first_model("baseline"), scenes, tmp_path / "theirs", classes=NEW)
    weights = (under("weights.", tensors_of(model)) for model in (ours, theirs))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert tensors_of(ours)["state.auxiliary.weight"].any()


@pytest.mark.parametrize(
    ("changes", "terms"),
    [
        ({}, "ce kd visual affinity aux"),
        ({"affinity": False}, "ce kd visual aux"),
        ({"visual": False}, "ce kd affinity aux"),
    ],
)
def test_each_contrast_can_be_switched_off(later_step, changes, terms):
    learner, _, batch = later_step(**changes)
    assert list(learner(batch)) == terms.split()


def test_affinity_segments_are_chosen_before_each_epoch_but_a_model_s_first(later_step, tmp_path):
    first, batches = begun(tiny("prelearn"), some_scenes(), tmp_path / "first")
    first.begin_epoch(0, batches, range(3))
    assert (first.selected == NO_SEGMENT).all()
    learner, batches, batch = later_step()
    learner.begin_epoch(0, batches, range(4))
    assert (learner.selected != NO_SEGMENT).flatten(1).any(1).all()
    assert learner(batch)["affinity"] > 0


def test_dinov2_s_segments_are_clusters_of_its_patches(later_step, monkeypatch):
    halves = torch.eye(2)[:, [0, 0, 0, 1]].view(1, 2, 1, 4).expand(1, 2, 3, 4)
    ids = semantic.cluster_patches(halves + 0.01 * torch.rand(1, 2, 3, 4), count=2)
    assert (ids == ids[0, 0]).tolist() == [[True] * 6 + [False] * 2] * 6

    def small(settings, classes, weights):
        return FrozenViT(FrozenViTSettings(backbone="test_vit", patches=30), classes, "random")

    monkeypatch.setattr(semantic, "FrozenViT", small)
    learner, _, batch = later_step(segmenter="dinov2", visual_segments=3)
    assert batch.maps["visual"].unique().tolist() == [0, 1, 2]
    assert learner(batch)["visual"] > 0


def test_new_classes_start_from_different_rows():
    """Row 0 scores both highest, and the second class loses less by taking row 1."""
    auxiliary = AuxiliaryClassifier(width=2, rows=3)
    auxiliary.weight.data = torch.tensor([[5.0, 6], [0, 5], [1, 0]])
    assert auxiliary.nearest(torch.eye(2))[:, :2].tolist() == [[5, 6], [0, 5]]
    assert len(auxiliary.nearest(torch.randn(7, 2)).unique(dim=0)) == 3


def test_labelled_and_pseudo_labelled_pixels_are_negatives_and_never_anchors(
    later_step, monkeypatch
):
    learner, _, batch = later_step(affinity=False)
    labels = batch.labels.clone()
    labels[:, :8] = torch.where(labels[:, :8] == 0, 2, labels[:, :8])  # as if pseudo-labelled
    monkeypatch.setattr(learner.baseline_loss, "pseudo_label", lambda *_: labels)
    calls = []
    monkeypatch.setattr(prelearn, "contrast", lambda *given, **_: calls.append(given) or 0)
    learner(batch)
    ((_, segments, _, others, _),) = calls
    cells = labels[:, 2::4, 2::4].flatten(1)
    assert (segments != NO_SEGMENT).equal(cells == 0)
    assert others.filled.sum() == sum(len(row[row > 0].unique()) for row in cells)


def test_pseudo_labels_fill_only_the_background(later_step):
    learner, _, batch = later_step()
    sure = torch.tensor([0.0, 0, 30, 0]).view(1, 4, 1, 1).expand(4, 4, 2, 2)
    assert learner.baseline_loss.pseudo_label(batch, sure).equal(
        torch.where(batch.labels == 0, 2, batch.labels)
    )
    assert learner.baseline_loss.pseudo_label(batch, 0 * sure).equal(
        torch.where(batch.labels == 0, IGNORE, batch.labels)
    )


def test_a_new_class_starts_from_the_auxiliary_row_that_scores_it_highest(later_step):
    learner, batches, _ = later_step()
    old = learner.teacher.network.rows
    assert learner.network.rows[:4].equal(old)

    images = list(batches.whole(range(len(batches.step.all_samples))))
    features = torch.cat([learner.teacher(batch.images).features for batch in images])
    pixels = F.interpolate(features, 8, mode="bilinear").permute(0, 2, 3, 1)
    labels = torch.cat([batch.labels for batch in images])[:, 2::4, 2::4]
    balloon, kite = (pixels[labels == index].mean(0) for index in (4, 5))
    # Along the line between the two means, with the balloon's at 1 and the kite's at −1, the rows
    # win in turn: row 0 beyond 1.5, row 3 down to 0, row 1 down to −1.5, and then row 2.
    direction = 2 * (balloon - kite) / (balloon - kite).square().sum()
    slopes, intercepts = torch.tensor([2.0, -1, -2, 1]), torch.tensor([-1.5, 0, -1.5, 0])
    weight, bias = (
        slopes[:, None] * direction,
        intercepts - slopes * (direction @ (balloon + kite) / 2),
    )
    state = learner.end_step(batches) | {"auxiliary.weight": weight, "auxiliary.bias": bias}
    learner.network.set_rows(old)
    learner.begin_step(batches, state)
    offsets = torch.cat([weight, bias[:, None]], 1)
    torch.testing.assert_close(learner.network.rows[4:], old[0] + offsets[[3, 1]])


def test_the_auxiliary_loss_of_an_untrained_classifier():
    auxiliary = AuxiliaryClassifier(width=2, rows=2)  # every row gives odds of 1:2
    auxiliary.sums.copy_(torch.eye(2))
    features, segments = torch.eye(2)[[0, 1, 1]][None], torch.tensor([[0, NO_SEGMENT, NO_SEGMENT]])
    loss = auxiliary.loss(features, segments, 1, known=torch.tensor([[False, True, False]]))
    assert loss.item() == pytest.approx((math.log(3) + 3 * math.log(3 / 2)) / 2)


def test_an_auxiliary_row_learns_to_beat_the_background_only_in_its_cluster():
    torch.manual_seed(0)
    kinds = torch.arange(60) % 3  # two unnamed things and one known class
    features = (3 * F.one_hot(kinds) + 0.1 * torch.randn(60, 3))[None]
    auxiliary = AuxiliaryClassifier(width=3, rows=2)
    auxiliary.cluster(F.normalize(features[0, kinds < 2], dim=1))
    optimiser = torch.optim.SGD(auxiliary.parameters(), lr=1)
    for _ in range(50):
        optimiser.zero_grad()
        auxiliary.loss(features, kinds.where(kinds < 2, NO_SEGMENT)[None], 2, kinds == 2).backward()
        optimiser.step()
    (row,) = auxiliary.nearest(torch.tensor([[0, 3.0, 0]]))
    assert (features[0] @ row[:-1] + row[-1] > 0).equal(kinds == 1)


def test_a_model_of_another_method_needs_another_initialisation(first_model, scenes, tmp_path):
    settings = {"method": "prelearn", "classes": NEW, "embedding_stride": 4}
    with pytest.raises(foreseg.ForesegError, match="--set init=mib"):
        foreseg.add(first_model("baseline"), scenes, tmp_path / "new", **settings)
    model = foreseg.add(first_model("baseline"), scenes, tmp_path / "new", init="mib", **settings)
    assert foreseg.load(model).description.method == "prelearn"


def test_a_step_of_one_epoch_still_selects_segments_and_trains_the_auxiliary_rows(scenes, tmp_path):
    model = foreseg.train(scenes, tmp_path / "m", classes=OLD, **tiny("prelearn", iterations=4))
    assert tensors_of(model)["state.auxiliary.weight"].any()

"""The methods that the paper compares with, each against its formulas written out at full size."""

import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from losses.test_pooled import slow_channels, slow_strips, slow_windows
from methods.formulas import assert_losses, full, plain_ce
from PIL import Image
from tiny import NEW, OLD, assert_same_model, begun, split_of, tiny

import foreseg
from foreseg import ForesegError
from foreseg.configuration import PRESETS, resolve
from foreseg.data import IGNORE, open_split
from foreseg.methods.alife import published
from foreseg.methods.looping import LoopMethod, modules_of
from foreseg.methods.mib import MibLoss
from foreseg.methods.parts.segments.saliency import salient_segments
from foreseg.methods.plop import medians, merge_pseudo_labels
from foreseg.methods.registry import METHODS
from foreseg.methods.ssul import confident_old_class, sigmoid_cross_entropy
from foreseg.networks.base import Output
from foreseg.networks.pre_activations import pre_activation_maps
from foreseg.testing.tiny import some_scenes

K, N = 4, 6
LONGER = {"iterations_per_class": 60, "scored": "last"}


def plain_kd(logits, teacher_logits):
    return -(teacher_logits.softmax(1) * logits[:, :K].softmax(1).log()).sum(1) / K


def mib_losses(logits, teacher_logits, labels, weight):
    q, p = logits.softmax(1), teacher_logits.softmax(1)
    ce = torch.where(labels == 0, -q[:, :K].sum(1).log(), plain_ce(logits, labels))
    merged = torch.cat([q[:, :1] + q[:, K:].sum(1, keepdim=True), q[:, 1:K]], 1)
    return {"ce": ce.mean(), "kd": weight * -(p * merged.log()).sum(1).mean() / K}


def six_maps(network, batch):
    """Each stage's last block before its activation, found without the taps."""
    maps = []
    for stage in range(1, 5):
        block = [b for b in network.backbone[f"layer{stage}"] if hasattr(b, "conv1")][-1]
        last = block.act3 if hasattr(block, "act3") else block.act2
        last.register_forward_pre_hook(lambda _, inputs: maps.append(inputs[0].clone()))
    features, logits = network(batch.images)
    folded = logits[:, :1] + logits[:, K:].sum(1, keepdim=True)
    return [*maps[:4], features, torch.cat([folded, logits[:, 1:K]], 1)]


def test_mib(later):
    learner, batch, teacher = later("mib")
    logits = full(learner.network, batch)
    assert_losses(learner, batch, mib_losses(logits, full(teacher, batch), batch.labels, 10))


def test_ilt(later):
    learner, batch, teacher = later("ilt")
    logits = full(learner.network, batch)
    drift = learner.network.encode(batch.images)[-1] - teacher.encode(batch.images)[-1]
    expected = {
        "ce": plain_ce(logits, batch.labels).mean(),
        "kd": 100 * plain_kd(logits, full(teacher, batch)).mean(),
        "features": 100 * drift.square().mean(),
    }
    assert_losses(learner, batch, expected)


def test_plop(later):
    learner, batch, teacher = later("plop")
    p = full(teacher, batch).softmax(1)
    entropy = -(p * p.log()).sum(1)
    ordered = entropy.flatten().sort().values[1024:3072]
    widest = ordered.diff().argmax()  # so that rounding moves no pixel across
    learner.max_nats.fill_(ordered[widest : widest + 2].mean())
    sure = entropy <= learner.max_nats[0]
    background = batch.labels == 0
    labels = torch.where(background, torch.where(sure, p.argmax(1), IGNORE), batch.labels)
    accepted = (background & sure).sum((1, 2)) / background.sum((1, 2))
    assert 0.1 < accepted.mean() < 0.9
    ours, theirs = six_maps(learner.network, batch), six_maps(teacher, batch)
    weights = [1e-2] * 5 + [5e-4]
    pod = sum(w * slow_strips(*pair) for w, *pair in zip(weights, ours, theirs, strict=True))
    expected = {
        "ce": (accepted[:, None, None] * plain_ce(full(learner.network, batch), labels)).mean(),
        "pod": math.sqrt(N / 2) * pod / 6,
    }
    assert_losses(learner, batch, expected)


@pytest.mark.parametrize("thresholds", ["median", "released"])
def test_plop_s_thresholds_on_a_sure_teacher(later, thresholds):
    learner, batch, _ = later("plop", thresholds=thresholds)
    logits = torch.zeros(1, K, 32, 32)
    logits[:, 0] = torch.linspace(5, 9, 32 * 32).view(32, 32)
    learner.teacher = lambda _: Output(logits, logits)
    batch = replace(batch, labels=torch.zeros(1, 32, 32, dtype=torch.long))
    limits = learner._thresholds(SimpleNamespace(per_epoch=1, augmented=lambda _: [batch]))
    share = (torch.special.entr(logits.softmax(1)).sum(1) <= limits[0]).float().mean()
    unit = math.log(K) * (1 if thresholds == "median" else K * math.log(N))
    if thresholds == "median":
        assert share.item() == pytest.approx(0.5, abs=0.02)
    else:  # nearly all fall into the first bin, whose middle is then taken for the median
        assert share > 0.7
        assert limits[0].item() == pytest.approx(0.005 * unit, rel=0.1)
    assert limits[1:].tolist() == pytest.approx([0.001 * unit] * 3)


def test_plop_s_medians_and_shares():
    counts = torch.tensor([[8, 2, 0, 0], [1, 0, 2, 5], [0, 0, 0, 0]])
    assert medians(counts).tolist() == pytest.approx([5 / 8 / 4, (3 + 1 / 5) / 4, 0])
    labels = torch.tensor([[[0, 0, 0, 4]], [[4, 4, 4, IGNORE]]])
    filled, shares = merge_pseudo_labels(
        labels, torch.tensor([[[2, 0, IGNORE, 1]], [[1, 1, 1, 1]]])
    )
    assert filled.tolist() == [[[2, 0, IGNORE, 4]], [[4, 4, 4, IGNORE]]]
    assert shares.tolist() == pytest.approx([2 / 3, 1])


def test_opening_the_taps_changes_no_output(first_model, tmp_path):
    learner, batches = begun(tiny("plop"), some_scenes(), tmp_path, first_model("plop"), [4])
    images = next(batches.augmented(range(1))).images
    *stages, features, _ = pre_activation_maps(learner.network.eval(), images)
    plain = foreseg.load(first_model("plop")).read_network().eval()
    torch.testing.assert_close(features, plain(images).features)
    assert all(stage.min() < 0 for stage in stages)


def test_rcil(later):
    learner, batch, teacher = later("rcil")
    ours, theirs = six_maps(learner.network, batch), six_maps(teacher, batch)
    pairs, scale = list(zip(ours, theirs, strict=True)), math.sqrt(N / 2)
    space = [w * slow_windows(*p) for w, p in zip([1e-2] * 5 + [5e-4], pairs, strict=True)]
    depth = [w * slow_channels(*p) for w, p in zip([1e-2] * 4 + [5e-4], pairs[:5], strict=True)]
    expected = mib_losses(full(learner.network, batch), full(teacher, batch), batch.labels, 100)
    expected |= {"space": scale * sum(space) / 6, "channels": scale * sum(depth) / 5}
    assert_losses(learner, batch, expected)


@pytest.mark.parametrize("in_both", [True, False])
def test_an_rcil_pair_after_consolidation(first_model, in_both):
    pair = foreseg.load(first_model("rcil")).read_network().pairs[0].eval()
    torch.manual_seed(0)
    for tensor in *pair.parameters(), pair.trained.norm.running_mean:
        tensor.data.normal_(std=0.3)
    x = torch.randn(2, pair.kept.conv.in_channels, 5, 5)
    a, b = pair.kept(x), pair.trained(x)
    pair.consolidate(in_both=in_both)
    expected = (a + b) / 2 if in_both else a / 4 + 3 * b / 4
    torch.testing.assert_close(pair(x), expected, atol=1e-4, rtol=1e-4)


def test_an_rcil_channel_comes_from_either_branch_or_both(first_model):
    pair = foreseg.load(first_model("rcil")).read_network().pairs[0].train()
    pair.kept.forward, pair.trained.forward = torch.ones_like, torch.zeros_like
    torch.manual_seed(0)
    mixed = pair(torch.empty(2, 9000, 1, 1))
    values, counts = mixed[0].unique(return_counts=True)
    assert torch.equal(*mixed)
    assert values.tolist() == [0, 0.5, 1]
    assert (counts / 9000).tolist() == pytest.approx([0.33, 0.34, 0.33], abs=0.02)


def test_sdr_keeps_the_mean_feature_of_each_labelled_class(later):
    learner, batch, teacher = later("sdr")
    before = learner.totals.clone()
    losses = learner(batch)
    features = learner.network.encode(batch.images)[-1].permute(0, 2, 3, 1)
    own = features[batch.labels[:, 8::16, 8::16] == 4].detach()
    torch.testing.assert_close(learner.totals[4, :-1].float(), own.sum(0))
    assert learner.totals[4, -1] == len(own) > 0
    assert torch.equal(learner.totals[:K], before[:K])
    assert before[1:K, -1].any()
    assert not before[0].any()
    expected = mib_losses(full(learner.network, batch), full(teacher, batch), batch.labels, 100)
    torch.testing.assert_close({name: losses[name] for name in expected}, expected)
    assert losses.keys() - expected.keys() == {"matching", "attraction", "repulsion", "sparsity"}


def test_alife(later):
    learner, batch, teacher = later("alife", ali_weight=3, kd_weight=7)
    logits, p, background = full(learner.network, batch), full(teacher, batch), batch.labels == 0
    ali = -(p.softmax(1) * logits.softmax(1)[:, :K].log()).sum(1)
    expected = {
        "ce": (plain_ce(logits, batch.labels) * ~background).mean(),
        "ali": 3 * ali[background].mean(),
        "kd": 7 * plain_kd(logits, p)[~background].mean(),
    }
    assert_losses(learner, batch, expected)


def test_alife_m_keeps_features_and_no_image_and_only_turns_the_old_ones(scenes, tmp_path):
    first = foreseg.train(scenes, tmp_path / "a", classes=OLD, **tiny("alife", memory=5))
    second = foreseg.add(first, scenes, tmp_path / "b", classes=NEW, later_lr=0.05)
    before, after = (foreseg.load(model).read("state") for model in (first, second))
    assert after["classes"].tolist() == list(range(N))
    assert after["features"].shape == (N, 5, 16)
    old, turned = before["features"], after["features"][:K]
    torch.testing.assert_close(turned @ turned.mT, old @ old.mT, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(turned, old, atol=1e-3)
    assert not (second / "memory.safetensors").exists()
    assert {path.name for path in (second / "curves").iterdir()} == {
        "main",
        "rotation",
        "classifier",
    }


def test_ssul(later):
    learner, batch, teacher = later("ssul")
    top, guesses = full(teacher, batch).sigmoid().max(1)
    limit = top.mean().item()
    learner.settings = learner.settings.model_copy(update={"min_probability": limit})
    batch.maps["salient"][:, 16:] = 1
    labels = torch.where((batch.labels == 0) & (batch.maps["salient"] == 1), N, batch.labels)
    filled = (batch.labels == 0) & (top >= limit) & (guesses > 0) & (guesses < K)
    labels = torch.where(filled, guesses, labels)
    targets = F.one_hot(labels.clamp(min=0), N + 1).permute(0, 3, 1, 2).float()
    bce = F.binary_cross_entropy_with_logits(
        full(learner.network, batch), targets, reduction="none"
    )
    assert (labels == N).any()
    assert filled.any()
    assert_losses(learner, batch, {"bce": bce.sum(1)[labels != IGNORE].mean()})


def test_ssul_by_hand():
    logits = torch.tensor([[3.0, 0, 0, 0], [0, 2, 0.5, 2], [0, 0, 0, 3]])[None, :, None]
    assert confident_old_class(logits, min_logit=1).flatten().tolist() == [0, 1, 0, 0]
    value = sigmoid_cross_entropy(logits[..., :2], torch.tensor([[[0, IGNORE]]]))
    assert value.item() == pytest.approx(math.log(1 + math.exp(-3)) + 2 * math.log(2))


def test_ssul_s_new_classes_start_as_the_unknown_which_counts_as_background(first_model):
    network = foreseg.load(first_model("ssul")).read_network().eval()
    network.add_head(2)
    logits = network(255 * torch.rand(1, 3, 32, 32)).logits
    torch.testing.assert_close(logits[:, K:N], logits[:, N:].expand(-1, 2, -1, -1))
    odds = torch.tensor([0.3, 0.5, 0.25]).view(1, 3, 1, 1)
    assert network.class_scores(odds.logit()).flatten().tolist() == pytest.approx([0.55, 0.5])


def test_a_segment_that_stays_off_the_frame_is_salient():
    segments = np.zeros((20, 20), np.uint8)
    segments[14:], segments[5:12, 5:12], segments[12:, 8] = 1, 2, 2
    assert np.array_equal(salient_segments(segments), segments == 2)


@pytest.mark.parametrize("white", [1, 255])
def test_ssul_takes_the_user_s_saliency_maps(white, scenes, tmp_path):
    split, maps = open_split(scenes, "train"), tmp_path / "maps"
    maps.mkdir()
    for sample in split.samples:
        Image.fromarray(np.uint8(white * (sample.read_mask() > 0))).save(
            maps / f"{sample.name}.png"
        )
    settings = tiny("ssul", saliency=maps)
    batch = next(begun(settings, split, tmp_path)[1].augmented(range(1)))
    assert torch.equal(batch.maps["salient"] == 1, batch.labels > 0)

    foreseg.train(scenes, tmp_path / "model", **settings)
    Image.new("L", (9, 9)).save(maps / f"{sample.name}.png")
    with pytest.raises(ForesegError, match="saliency was '16 files"):
        foreseg.train(scenes, tmp_path / "model", **settings)
    (maps / f"{sample.name}.png").unlink()
    with pytest.raises(ForesegError, match=f"no saliency map for 1 images, such as {sample.name}"):
        foreseg.train(scenes, tmp_path / "other", **settings)


def test_recall_paints_the_background_of_its_own_images_only(later):
    learner, batch, teacher = later("recall")
    learner.teacher.network.classifier.bias[2] += 5
    teacher.classifier.bias.data[2] += 5
    batch = replace(batch, replayed=torch.tensor([True, False, False, True]))
    painted = (batch.labels == 0) & ~batch.replayed[:, None, None]
    labels = torch.where(painted, full(teacher, batch).argmax(1), batch.labels)
    ce = F.cross_entropy(full(learner.network, batch), labels, ignore_index=IGNORE)
    assert_losses(learner, batch, {"ce": ce})


def test_recall_labels_each_folder_with_the_helper_of_its_class(first_model, replay, tmp_path):
    settings = {"method": "recall", "replay": replay}
    first = first_model("finetune")
    second = foreseg.add(first, some_scenes(), tmp_path / "second", classes="balloon", **settings)
    state = foreseg.load(second).read("state")
    assert [state[f"{n}.ids"].tolist() for n in (0, 1)] == [[0, 1, 2, 3], [0, 4]]
    state["0.classifier.bias"][3] = state["1.classifier.bias"][1] = 1e3
    learner, _ = begun(tiny(**settings), some_scenes(), tmp_path, second, [5])
    found = {(s.name.split("/")[-2], *np.unique(s.read_mask())) for s in learner._replay(state)}
    assert found == {("House", 3), ("Tree", 3), ("Car", 3), ("Balloon", 4)}
    before, after = (foreseg.load(m).read_network().backbone.state_dict() for m in (first, second))
    torch.testing.assert_close(before, after, rtol=0, atol=0)


def test_recall_asks_for_its_images_before_a_study_trains_anything(replay, scenes, tmp_path):
    with pytest.raises(ForesegError, match="Give --set replay=FOLDER"):
        foreseg.benchmark(scenes, tmp_path / "s", setup="3-1", **tiny("recall"))
    fewer = shutil.copytree(replay, tmp_path / "r", ignore=shutil.ignore_patterns("Balloon"))
    with pytest.raises(ForesegError, match="no folder of images for balloon"):
        foreseg.benchmark(scenes, tmp_path / "s", setup="3-1", **tiny("recall", replay=fewer))
    assert not (tmp_path / "s").exists()


def test_a_method_that_takes_over_a_model_brings_its_own_recipe(first_model, scenes, tmp_path):
    taken = foreseg.add(first_model("finetune"), scenes, tmp_path / "a", classes=NEW, method="mib")
    assert_same_model(taken, foreseg.add(first_model("mib"), scenes, tmp_path / "b", classes=NEW))
    with pytest.raises(ForesegError, match="rcil cannot add classes"):
        foreseg.add(taken, scenes, tmp_path / "c", method="rcil")


@pytest.mark.parametrize(
    ("name", "layout", "expected"),
    [
        ("mib", "voc", {"batch_size": 24, "nesterov": True, "epochs": 30, "freeze_norm": False}),
        (
            "plop",
            "ade20k",
            {"feature_weight": 1e-3, "logit_weight": 1e-5, "init": "mib"},
        ),
        ("rcil", "ade20k", {"feature_weight": 5e-6, "logit_weight": 5e-7, "kd_weight": 100}),
        ("rcil", "voc", {"lr": 0.02, "later_lr": 0.001}),
        ("prelearn", "voc", {"freeze_norm": False, "later_lr": 0.001, "ample_share": 0}),
        ("sdr", "voc", {"batch_size": 8, "kd_weight": 100}),
        ("ssul", "voc", {"batch_size": 32, "epochs": 50, "later_lr": 0.01, "unknown": "salient"}),
        ("ssul", "ade20k", {"batch_size": 24, "epochs": 100, "later_lr": 0.05, "unknown": "all"}),
    ],
)
def test_published_settings(name, layout, expected):
    method = METHODS[name]
    settings = resolve(method.schema, method.defaults("paper", layout), {})
    assert settings.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("name", "earlier", "explicit", "iterations"),
    [
        ("plop", (10,), {}, 10 * 4),
        ("plop", (15,), {}, 30 * 4),
        ("plop", (10,), {"epochs": 2}, 2 * 4),
        ("alife", (15,), {}, 10 * 4),
        ("alife", (15, 1), {}, 5 * 4),
        ("recall", (15,), {}, 1500),
    ],
)
def test_published_lengths(name, earlier, explicit, iterations, later):
    method, step = METHODS[name], later("mib")[0].step
    step = replace(step, samples=step.samples * 8, labelled=(4,), layout="voc")
    settings = resolve(method.schema, method.defaults("paper", "voc"), explicit)
    assert method.schedule(settings, replace(step, earlier_classes=earlier))["main"] == iterations


@pytest.mark.parametrize("preset", ["small", "cpu"])
def test_the_short_presets_scale_every_recipe_by_one_rule(preset):
    """They set the same values for all methods, and leave what is a method's own as published."""
    shared = PRESETS[preset] | PRESETS["paper"] | {"nesterov": 0, "published_length": 0}
    for method in METHODS.values():
        if issubclass(method, LoopMethod):
            short, published = (
                resolve(method.schema, method.defaults(name, "voc"), {}).model_dump()
                for name in (preset, "paper")
            )
            assert short.pop("later_lr") == pytest.approx(3 * published["later_lr"])
            assert all(short[k] == v for k, v in PRESETS[preset].items() if k in short)
            assert all(published[k] == v for k, v in short.items() if k not in {*shared, "epochs"})


@pytest.mark.parametrize("method", ["ilt", "mib", "plop", "sdr", "rcil", "alife"])
def test_distillation_scale_multiplies_the_losses_that_use_the_teacher(later, method):
    losses = []
    for scale in 1, 3:
        learner, batch, _ = later(method, distillation_scale=scale)
        torch.manual_seed(0)
        losses.append({name: loss.item() for name, loss in learner(batch).items()})
    distilled = {"kd", "features", "pod", "space", "channels", "ali"}
    expected = {name: loss * (3 if name in distilled else 1) for name, loss in losses[0].items()}
    assert losses[1] == pytest.approx(expected, rel=1e-4)


def test_mib_s_weight_follows_the_setup(later):
    learner = later("mib")[0]
    step = replace(learner.step, labelled=(4,), layout="voc")
    steps = replace(step, earlier_classes=(15,)), replace(step, earlier_classes=(19,))
    assert [MibLoss(learner.settings, step).kd_weight for step in steps] == [100, 10]


@pytest.mark.parametrize("method", ["mib", "plop", "rcil", "alife"])
def test_dropout_is_off_in_later_steps_even_where_batchnorm_trains(later, method):
    network = later(method, freeze_norm=False)[0].train().network
    assert not any(module.training for module in modules_of(network, torch.nn.Dropout))
    assert any(module.training for module in modules_of(network, torch.nn.BatchNorm2d))


def test_alife_s_weights_follow_the_setup_and_step(later):
    step = replace(later("alife")[0].step, labelled=(4,), layout="voc")
    weights = [published(replace(step, earlier_classes=e)) for e in [(15, 1), (19,), (10,)]]
    assert [(w.ali_weight, w.kd_weight, w.replay_weight) for w in weights] == [
        (5, 10, 20),
        (1, 1, 1),
        (1, 1, 1),
    ]


@pytest.mark.parametrize(
    "method", ["mib", "plop", "sdr", "ssul", "rcil", "alife", "recall", "nest"]
)
def test_given_time_it_learns_a_new_class_and_keeps_the_old(method, tmp_path):
    """Red squares are old and blue ones new. Each image has one of each, and labels only one."""
    rng = np.random.default_rng(0)

    def scene(classes=(0, 0, 1, 2)):
        mask = rng.permutation(classes).reshape(2, 2).repeat(16, 0).repeat(16, 1)
        colours = np.array([[110, 110, 110], [220, 30, 30], [30, 30, 220]])
        return np.uint8(colours[mask] + rng.integers(0, 20, (32, 32, 3))), mask

    data = split_of(["red", "blue"], [scene() for _ in range(16)])
    (tmp_path / "red").mkdir()
    Image.fromarray(scene([0, 0, 0, 1])[0]).save(tmp_path / "red/0.png")
    own = {"recall": {"replay": tmp_path}, "ssul": {"unknown": "all"}}.get(method, {})
    settings = tiny(method, output_stride=8, iterations=80, lr=0.05, later_lr=0.01, **own)
    (run,) = foreseg.benchmark(data, tmp_path / ".s", setup="1-1", **settings | LONGER)
    assert min(run["iou"].values()) > 50, run["iou"]


def test_a_method_inherits_the_user_s_choices_and_not_another_s_defaults(scenes, tmp_path):
    first = foreseg.train(scenes, tmp_path / "a", classes=OLD, **tiny("mib", later_lr=0.002))
    for method, expected in ("sdr", {"kd_weight": 100}), ("baseline", {"kd_temperature": 2}):
        later = foreseg.add(first, scenes, tmp_path / method, classes=NEW, method=method)
        expected["later_lr"] = 0.002
        assert foreseg.load(later).settings.model_dump(include=set(expected)) == expected

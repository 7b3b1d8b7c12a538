import math
import re
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tiny import begun, split_of, tiny

from foreseg.data import open_split
from foreseg.data.resizing import resize_image
from foreseg.methods.parts.segments.affinity import affinity_segments, cut, merge
from foreseg.model.folder import Model
from foreseg.studies.reports import charts
from foreseg.studies.reports.analysis import class_balanced, most_illustrative
from foreseg.studies.reports.charts import line_chart
from foreseg.studies.reports.confusion import NormalisedConfusion
from foreseg.studies.reports.feature_fitness import TOP_CHANNELS, ClassFeatureSums
from foreseg.studies.reports.runs import ReportedRun
from foreseg.studies.reports.segmenting import PrelearnSegmenter, affinity_stages


def run_of(entry, curves=None):
    run = ReportedRun(entry, Path())
    vars(run)["curves"] = curves or {}
    return run


def test_worked_fitness():
    features = torch.tensor([[3.0, 4], [0, 2], [5, 0], [9, 9]]).T[:, None]
    sums = ClassFeatureSums(5)  # no pixel is of class 4
    sums.add(features, np.array([[1, 2, 3, 0]], np.int16))
    # Class 1 has cosines 0.8 and 0.6 with the others, class 2 has 0.8 and 0, class 3 0.6 and 0.
    assert sums.fitness(slice(3)) == pytest.approx(((1.4 + 1) / 2, (3.5 + 1) / 2, (0.7 + 0.4) / 2))
    assert sums.fitness(slice(3, None)) == pytest.approx((1, 2.5, 0.3))
    assert sums.fitness(slice(4, None)) == (None, None, None)


def test_fitness_matches_a_reference_that_compares_every_pair_of_pixels():
    torch.manual_seed(0)
    sums, pixels = ClassFeatureSums(4), {1: [], 2: [], 3: []}
    for height, width in (7, 9), (10, 5):
        features, mask = torch.randn(24, 3, 4), torch.randint(-1, 4, (height, width))
        sums.add(features, mask.numpy().astype(np.int16))
        upsampled = F.interpolate(features[None], (height, width), mode="nearest-exact")[0]
        for label, found in pixels.items():
            found.extend(upsampled[:, mask == label].T)

    def slow(label):
        own, others = pixels[label], [pixels[other] for other in pixels if other != label]
        return (
            np.mean([f.abs().sum() / f.norm() for f in own]),
            np.mean([sorted(f.tolist())[-TOP_CHANNELS:] for f in own]),
            np.mean([np.mean([torch.cosine_similarity(a, b, 0) for a, b in product(own, other)])
                     for other in others]),
        )  # fmt: skip

    assert sums.fitness(slice(3)) == pytest.approx(np.mean([slow(1), slow(2)], 0), abs=1e-5)
    assert sums.fitness(slice(3, None)) == pytest.approx(slow(3), abs=1e-5)


@given(st.integers(0, 999), st.integers(1, 9))
def test_a_cut_matches_merging_until_so_many_are_left(seed, count):
    rng = torch.Generator().manual_seed(seed)
    sums = torch.randn(8, 5, generator=rng) * (torch.rand(8, 1, generator=rng) > 0.25)
    filled = [i for i in range(8) if sums[i].any()]
    left = [(i,) for i in filled]
    while len(left) > count:
        pairs = ((a, b) for a in left for b in left if a < b)
        a, b = max(pairs, key=lambda p: torch.cosine_similarity(*(sums[[*s]].sum(0) for s in p), 0))
        left = [segment for segment in left if segment not in (a, b)] + [a + b]
    nodes = cut(merge(sums[None]), count)[0].tolist()
    found = {frozenset(j for j in filled if nodes[j] == nodes[i]) for i in filled}
    assert found == set(map(frozenset, left))


def test_merged_segments_nest_and_end_in_the_methods_own_selection():
    embeddings = torch.randn(1, 6, 12, 12, generator=torch.Generator().manual_seed(0))
    stages = affinity_stages(embeddings, 5, 0.5)
    assert stages["selected"].equal(affinity_segments(embeddings, 5, 0.5)[0])
    nested = [stages[title].flatten() for title in ("25 clusters", "9 by merging", "4 by merging")]
    assert [len(ids.unique()) for ids in nested[1:]] == [9, 4]
    assert torch.stack(nested).unique(dim=1).shape[1] == len(nested[0].unique())
    assert len(stages["4 direct"].unique()) == 4


def test_segments_come_from_the_features_that_training_cuts(first_model, scenes, tmp_path):
    model = Model(first_model("prelearn"), "cpu")
    samples = open_split(scenes, "train").samples[:4]
    images = [resize_image(sample.read_image(), (32, 32)).copy() for sample in samples]
    split = split_of(model.classes[1:], [(image, np.ones((32, 32))) for image in images])
    method, batches = begun(tiny("prelearn"), split, tmp_path)
    method.network.load_state_dict(model.read("weights"))
    with patch("foreseg.methods.prelearn.affinity_segments", wraps=affinity_segments) as cutting:
        method.begin_epoch(1, batches, range(1))
    features, *settings = cutting.call_args.args
    segmenter = PrelearnSegmenter(model)
    torch.testing.assert_close(torch.cat([segmenter.features(i) for i in images]), features)
    selected = affinity_segments(segmenter.features(images[0]), *settings)[0]
    np.testing.assert_array_equal(segmenter(images[0])["selected"], selected)


def test_each_groups_mean_over_the_steps_and_seeds(entry):
    def seed(*steps):
        scored = [{"model": "m", "iou": dict(zip("abcdef", s, strict=False))} for s in steps]
        return run_of(entry("mib", "1-2", list("abcdef"), steps=scored))

    runs = [
        seed([90, 70], [80, 60, 40, None], [70, 50, 30, None, 10, 20]),
        seed([90, 50], [80, 40, 20, None], [70, 30, 10, None, 20, 30]),
    ]
    assert charts.group_miou(runs, 0) == [(1, 75), (2, 65), (3, 55)]
    assert charts.group_miou(runs, 1) == [(2, 30), (3, 20)]
    assert charts.group_miou(runs, 2) == [(3, 20)]
    joint = seed([80, 60, 50, 40, 30, 20])
    assert charts.group_miou([joint], 0) == [(3, 70)]


def test_convergence_runs_on_through_the_later_steps(entry):
    def seed(*steps):
        points = [[{"iteration": 10 * i, "iou/new": v} for i, v in enumerate(s)] for s in steps]
        return run_of(entry(), {step: {"main": own} for step, own in enumerate(points, 1)})

    runs = [seed([0, 10, 30], [15, 20]), seed([2, 20, 40], [19, 30])]
    assert charts.epoch_miou(runs, "iou/new") == [(0, 1), (10, 15), (20, 35), (20, 17), (30, 25)]
    assert charts.convergence([run_of(entry())], {"prelearn": 0}) is None


def test_losses_put_stages_end_to_end_and_stay_few(entry):
    first = {"main": [{"iteration": i, "loss/ce": 1.0, "loss/aux": 0.0} for i in range(1, 5001)]}
    later = {
        "main": [{"iteration": 20, "loss/ce": 3.0}, {"iteration": 30, "loss/ce": 2.0}],
        "rotation": [{"iteration": 10, "loss/turn": 0.5}],
    }
    lines = charts.loss_lines(run_of(entry(), {0: first, 1: later}))
    drawn = {name: [p for p in line if not math.isnan(p[0])] for name, line in lines.items()}
    assert drawn.keys() == {"ce", "turn"}
    assert (drawn["ce"][-2:], drawn["turn"]) == ([(1.5, 3), (1.75, 2)], [(2, 0.5)])
    assert len(drawn["ce"]) <= charts.MAX_POINTS


def test_a_chart_draws_its_points_to_scale():
    svg = line_chart({3: [(0, 0), (1, 40), (4, 10)]}, "x", ymax=50)
    path = re.search(r'id="series-3">\s*<path d="([^"]*)"', svg)[1]
    points = np.array(re.findall(r"[\d.]+", path), float).reshape(3, 2)
    (x1, y1), (x2, y2) = points[1:] - points[0]
    assert (x2 / x1, y1 / y2) == pytest.approx((4, 4), abs=0.01)
    assert y1 < 0
    assert {"10", "50"} <= set(re.findall(r">([^<]*)</text>", svg))


def test_a_point_on_its_own_is_still_drawn():
    svg = line_chart({0: [(0, 1), (1, 2), (math.nan, math.nan), (2, 3)]}, "x")
    assert svg.partition('id="series-0"')[2].count("<use") == 1


def test_a_worked_confusion_matrix():
    counts = np.array([[90, 10, 0, 0], [12, 6, 2, 0], [0, 1, 3, 0], [0, 0, 0, 0]])
    matrix = NormalisedConfusion("_abc", counts, 2)
    assert matrix.percent[1:].tolist() == [[60, 30, 10, 0], [0, 25, 75, 0], [0] * 4]
    assert matrix.mistakes == [("b", "a", 25), ("_", "a", 10), ("a", "b", 10), ("a", "_", 60)]
    darkness = -matrix.heat_map[1].sum(1, dtype=int)
    assert darkness.tolist() == sorted(set(darkness.tolist()), reverse=True)


def test_classes_take_turns_to_choose_the_images():
    masks = [[1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 2, 2], [3, 3, 3], [0, 0, 0]]
    samples = split_of("abc", [(np.zeros((1, 3, 3), np.uint8), [mask]) for mask in masks]).samples

    def numbers(chosen):
        return [int(sample.name) for sample in chosen]

    assert numbers(class_balanced(samples, [2, 3, 1], 3)) == [3, 4, 0]
    assert numbers(class_balanced(samples, [2, 3, 1], 99)) == [3, 4, 0, 1, 2]
    assert numbers(most_illustrative(samples, [1, 3], 3)) == [1, 4, 3]

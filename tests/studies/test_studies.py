import json
import shutil
import threading
from unittest.mock import patch

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import NEW, OLD, assert_same_model, split_of, tiny

import foreseg
from foreseg import ForesegError
from foreseg.data import Split, open_split
from foreseg.data.scenario import Scenario
from foreseg.engine.checkpoint import Checkpoint
from foreseg.engine.curves import read_curves
from foreseg.engine.run_folder import claimed
from foreseg.model.scoring import count_confusion
from foreseg.studies.config import READY_MADE, read_study_config
from foreseg.studies.plan import find_method_specs, find_orders
from foreseg.studies.protocol import TEST_CROP
from foreseg.studies.results import RunResult

SETTINGS = tiny("prelearn-stats") | tiny("baseline")
PLAIN = tiny("baseline")


def results_of(folder):
    return json.loads((folder / "results.json").read_text())["runs"]


def test_a_benchmark_is_train_then_add(scenes, tmp_path):
    study, methods = tmp_path / "study", "baseline,baseline:alpha=0,mib,joint"
    results = foreseg.benchmark(
        scenes, study, setup="3-2,3-1", seeds=2, **PLAIN | {"method": methods}
    )
    assert results_of(study) == results
    assert results[0].keys() == RunResult.__annotations__.keys()
    assert len({(run["method"], run["setup"], run["seed"]) for run in results}) == 16
    assert len(list((study / "first-steps").iterdir())) == 4  # old classes and joint, per seed
    run = results[0]
    assert run["all"] == pytest.approx((4 * run["old"] + 2 * run["new"]) / 6)
    assert [len(step["iou"]) for step in results[1]["steps"]] == [4, 5, 6]
    first, last = (step["iou"] for step in run["steps"])
    assert run["mean_over_steps"] == pytest.approx((sum(first.values()) / 4 + run["all"]) / 2)
    assert run["forgetting"] == pytest.approx(sum(first[c] - last[c] for c in OLD.split(",")) / 3)
    assert run["all_without_background"] == pytest.approx((6 * run["all"] - last["background"]) / 5)

    split = open_split(scenes, "train")
    old, new = (
        split_of(
            split.classes[1:],
            [(s.read_image(), s.read_mask()) for s in split.samples if s.present & ids],
        )
        for ids in ({1, 2, 3}, {4, 5})
    )
    first = foreseg.train(old, tmp_path / "first", classes=OLD, **PLAIN)
    second = foreseg.add(first, new, tmp_path / "second", classes=NEW)
    assert_same_model(second, study / run["model"])


def test_a_run_that_has_not_converged_is_marked(tmp_path, capsys):
    """Each image is half of the old class, which is dark, and half of the new."""
    masks = [np.rot90(np.repeat([[1, 2]], 16, 1).repeat(32, 0), turns) for turns in range(4)]
    images = [np.uint8(100 * mask)[..., None].repeat(3, 2) for mask in masks]
    settings = tiny("baseline", output_stride=8, iterations=30, iterations_per_class=15, lr=0.05)
    settings["method"] = "baseline:later_lr=1e-9:init=random,baseline:later_lr=0.01"
    data = split_of(["old", "new"], zip(images, masks, strict=True))
    runs = foreseg.benchmark(data, tmp_path, setup="1-1", scored="last", **settings)
    for run in runs:
        predicted = np.stack(foreseg.load(tmp_path / run["model"]).predict(images))
        recall = 100 * (predicted[np.stack(masks) == 2] == 2).mean()
        assert run["training_recall"] == [pytest.approx(recall, abs=0.1)]
    assert [run["converged"] for run in runs] == [False, True]
    assert "Not converged on 1-1: baseline:later_lr=1e-9:init=random. " in capsys.readouterr().err
    page = foreseg.report(tmp_path, images=0).read_text()
    assert page.count("(not converged)") == page.count("init=random (not converged)") > 0


@pytest.mark.parametrize(
    ("name", "memory"), [("prelearn-stats", 0), ("prelearn", 3), ("mib", 3), ("alife", 3)]
)
def test_a_shared_first_step_is_what_the_method_would_have_trained(name, memory, scenes, tmp_path):
    settings = tiny(name, memory=memory)
    (run,) = foreseg.benchmark(scenes, tmp_path / "s", setup="3-2", **settings)
    split = open_split(scenes, "train")
    pairs = [(s.read_image(), s.read_mask()) for s in split.samples if s.present & {1, 2, 3}]
    alone = foreseg.train(
        split_of(split.classes[1:], pairs), tmp_path / "m", classes=OLD, **settings
    )
    assert_same_model(tmp_path / "s" / run["steps"][0]["model"], alone)
    shared, own = (read_curves(curves) for curves in tmp_path.glob("s/first-steps/*/curves"))
    assert shared == own  # to the very times, so it was trained once


def test_a_study_grows_but_keeps_one_protocol_and_one_meaning_for_a_label(scenes, tmp_path):
    for method in "finetune", "joint":
        foreseg.benchmark(scenes, tmp_path, setup="4-1", **tiny(method))
    assert len(results_of(tmp_path)) == 2
    with pytest.raises(ForesegError, match="split was 'val', now '20% hold-out of train'"):
        foreseg.benchmark(scenes, tmp_path, setup="4-1", holdout=True, **tiny("joint"))
    with pytest.raises(ForesegError, match="iterations was 10, now 11"):
        foreseg.benchmark(scenes, tmp_path, setup="4-1", **tiny("joint", iterations=11))


def test_each_network_is_evaluated_once_and_lost_scores_are_recomputed(scenes, tmp_path):
    def benchmark(methods):
        with patch("foreseg.studies.folder.count_confusion", wraps=count_confusion) as counting:
            results = foreseg.benchmark(
                scenes, tmp_path, setup="4-1", **PLAIN | {"method": methods}
            )
        return results, counting.call_count

    results, evaluations = benchmark("finetune,mib:memory=2")
    assert evaluations == 3 + 2  # the first steps are one network; later ones add their recall
    assert benchmark("finetune,mib:memory=2") == (results, 0)
    shutil.rmtree(tmp_path / "scores")
    assert benchmark("finetune,mib:memory=2") == (results, 5)


def test_a_damaged_results_file_is_named_before_any_training(scenes, tmp_path):
    (tmp_path / "results.json").write_text('{"runs": [{"method": "mib"}]}')
    with pytest.raises(ForesegError, match=r"results.json is damaged: runs.0.\w+: Field required"):
        foreseg.benchmark(scenes, tmp_path, setup="4-1", **PLAIN)
    assert not (tmp_path / "first-steps").exists()


def test_orders(scenes, tmp_path):
    orders = ["default,shuffled1", "kite,4,3,2,1"]
    results = foreseg.benchmark(scenes, tmp_path, setup="4-1", order=orders, **tiny("finetune"))
    assert len({run["order"] for run in results}) == len({run["model"] for run in results}) == 3
    assert list(results[2]["iou"]) == ["background", "kite", "balloon", "car", "tree", "house"]


def test_ways_to_name_orders():
    voc = Split(("background", *(f"c{n}" for n in range(1, 21))), (), "voc", "")
    orders = find_orders("A,b", voc)
    assert (list(orders), orders["b"][-5:]) == (["default", "b"], [17, 3, 6, 18, 10])
    backwards = list(range(20, 0, -1))
    for given in voc.classes[:0:-1], backwards, [backwards], ",".join(map(str, backwards)):
        assert list(find_orders(given, voc).values()) == [backwards]
    with pytest.raises(ForesegError, match="leaves out c2"):
        find_orders("c1", voc)


def test_numbered_jobs_share_the_runs_out(scenes, tmp_path):
    settings = PLAIN | {"method": "finetune,mib,ilt", "setup": "4-1"}
    shares = [foreseg.benchmark(scenes, tmp_path, job=f"{n}/2", **settings) for n in (1, 2)]
    assert [[run["method"] for run in share] for share in shares] == [["finetune"], ["mib", "ilt"]]
    assert len(results_of(tmp_path)) == 3
    with pytest.raises(ForesegError, match="such as 2/4"):
        foreseg.benchmark(scenes, tmp_path, job="0/2", **settings)


def test_a_job_passes_over_another_s_run_and_waits_for_its_first_step(
    scenes, tmp_path, monkeypatch, capsys
):
    settings = PLAIN | {"method": "finetune,mib", "setup": "4-1"}
    foreseg.benchmark(scenes, tmp_path / "seen", job="1/2", **settings)
    run_lock, first_lock = (
        tmp_path / "s/.locks" / next(tmp_path.glob(f"seen/.locks/{pattern}")).name
        for pattern in ("?" * 32, "finetune-*")
    )
    waiting, released = threading.Event(), threading.Event()
    monkeypatch.setattr("foreseg.studies.folder.sleep", lambda _: waiting.set() or released.wait())
    results = []
    job = threading.Thread(
        target=lambda: results.extend(foreseg.benchmark(scenes, tmp_path / "s", **settings))
    )
    with claimed(run_lock):
        with claimed(first_lock):
            job.start()
            assert waiting.wait(60)
            assert not (tmp_path / "s/first-steps").exists()
        released.set()
        job.join()
    assert [run["method"] for run in results] == ["mib"]
    assert "finetune on 4-1, seed 0 is left to the job" in capsys.readouterr().err


def test_scoring_each_epoch_changes_no_weight_and_ends_at_the_result(scenes, tmp_path):
    settings = tiny("prelearn", max_prior_shift=1) | {"setup": "4-1"}
    (plain,), (run,) = (
        foreseg.benchmark(scenes, tmp_path / scored, scored=scored, **settings)
        for scored in ("last", "epoch")
    )
    assert (len(plain["steps"]), plain["mean_over_steps"], plain["forgetting"]) == (1, None, None)
    assert_same_model(tmp_path / "last" / plain["model"], tmp_path / "epoch" / run["model"])
    points = read_curves(tmp_path / "epoch" / run["model"] / "curves")["main"]
    scores = [point for point in points if "iou/all" in point]
    assert (scores[0]["iteration"], scores[-1]["iteration"]) == (0, 6)
    assert scores[-1]["iou/all"] == pytest.approx(run["all"])


def test_tensorboard_reads_each_point_of_a_resumed_run_once(scenes, tmp_path, monkeypatch):
    def save_or_die(self, done, save=Checkpoint.save):
        if done == 40:
            raise KeyboardInterrupt
        save(self, done)

    settings = tiny("finetune", iterations=45, checkpoint_seconds=0)
    with monkeypatch.context() as dying:
        dying.setattr(Checkpoint, "save", save_or_die)
        with pytest.raises(KeyboardInterrupt):
            foreseg.train(scenes, tmp_path / "m", **settings)
    curves = foreseg.train(scenes, tmp_path / "m", **settings) / "curves"
    events = EventAccumulator(str(curves / "main")).Reload()
    assert [event.step for event in events.Scalars("loss/ce")] == [20, 40, 45]
    losses = [point["loss/ce"] for point in read_curves(curves)["main"]]
    assert [event.value for event in events.Scalars("loss/ce")] == pytest.approx(losses)
    assert events.Scalars("lr")[0].value == pytest.approx(0.01 * (1 - 19 / 45) ** 0.9)


def test_a_dry_run_counts_what_is_left_and_writes_nothing(scenes, tmp_path, capsys):
    settings = SETTINGS | {"method": "mib,plop,prelearn-stats,joint", "setup": "3-1"}

    def left():
        rows = foreseg.benchmark(scenes, tmp_path / "s", dry_run=True, **settings)
        assert all((row["seconds"] > 0) == (row["steps"] > 0) for row in rows)
        return [(row["steps"], row["iterations"]) for row in rows]

    assert left() == [(3, 22), (2, 12), (3, 10), (1, 10)]
    assert not list(tmp_path.iterdir())
    assert "in all" in capsys.readouterr().out
    foreseg.benchmark(scenes, tmp_path / "s", **PLAIN | {"method": "mib", "setup": "3-1"})
    assert left() == [(0, 0), (2, 12), (3, 10), (1, 10)]


@pytest.mark.parametrize("name", READY_MADE)
def test_a_ready_made_study_resolves(name):
    config, settings = read_study_config(name, {})
    specs = find_method_specs(config.method, "paper", "voc", settings)
    assert "prelearn" in [spec.label for spec in specs]
    assert config.holdout == (config.scored == "epoch") == name.startswith("figure")


@pytest.mark.parametrize(
    ("name", "classes", "steps"), [("voc-5-3", 20, 6), ("voc-2-2", 20, 10), ("ade-100-5", 150, 11)]
)
def test_a_long_setup_fits_its_data(name, classes, steps):
    (setup,) = read_study_config(name, {})[0].setup
    assert len(Scenario.of(setup, range(1, classes + 1)).steps) == steps


def test_options_win_over_a_study_file(scenes, tmp_path, capsys):
    study = tmp_path / "mine.yaml"
    study.write_text("setup: 3-2\nmethod: [recall, mib]\nonly_with: {recall: replay}\nseeds: 2\n")
    settings = {name: value for name, value in PLAIN.items() if name != "method"}
    (run,) = foreseg.benchmark(scenes, tmp_path / "s", study=study, seeds=1, **settings)
    assert (run["method"], run["setup"]) == ("mib", "3-2")
    assert "recall is left out" in capsys.readouterr().err
    study.write_text("setup: 3-2\nseed s: 2")
    with pytest.raises(ForesegError, match="Unknown setting 'seed s'"):
        foreseg.benchmark(scenes, tmp_path / "s", study=study)
    with pytest.raises(ForesegError, match="Did you mean 'table1'"):
        foreseg.benchmark(scenes, tmp_path / "s", study="table-1")


def test_a_run_that_fails_holds_up_no_other_and_binds_no_label(scenes, tmp_path):
    settings = PLAIN | {"setup": "4-1", "method": "mib:weights=missing.pt,finetune"}
    with pytest.raises(ForesegError, match=r"1 of 2 runs failed.\nmib:weights=missing.pt on 4-1"):
        foreseg.benchmark(scenes, tmp_path, **settings)
    assert [run["method"] for run in results_of(tmp_path)] == ["finetune"]
    with pytest.raises(ForesegError, match="no backbone 'resnet1'"):
        foreseg.benchmark(scenes, tmp_path, **settings | {"method": "mib", "backbone": "resnet1"})
    assert foreseg.benchmark(scenes, tmp_path, **settings | {"method": "mib"})


def test_the_last_step_is_evaluated_on_the_papers_crop_of_every_image(
    scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr("foreseg.studies.protocol.TEST_CROP", TEST_CROP)  # undo the small one
    split = open_split(scenes, "train")
    pairs = [(s.read_image(), s.read_mask()) for s in split.samples]
    data = split_of(split.classes[1:], [*pairs, (pairs[0][0] // 2, 0 * pairs[0][1])])
    method = "finetune:atrous_rates=[2,4]"
    (run,) = foreseg.benchmark(data, tmp_path, setup="4-1", **PLAIN | {"method": method})
    assert sum(map(sum, run["confusion"])) == 17 * 512**2
    assert (run["protocol"]["split"], run["settings"]["atrous_rates"]) == ("train", [2, 4])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("order: 5", r"Bad option for .*s\.yaml: order.* = 5"),
        ("order: ''", "An order is empty"),
        ("methods: [mib]", "Did you mean 'method'"),
        ("method: recall\nonly_with: {recall: replay}", "No method is left"),
    ],
)
def test_a_bad_study_file_is_refused(line, message, scenes, tmp_path):
    (tmp_path / "s.yaml").write_text(f"setup: 4-1\n{line}")
    with pytest.raises(ForesegError, match=message):
        foreseg.benchmark(scenes, tmp_path / "out", study=tmp_path / "s.yaml")

"""Two CPU ranks under `torchrun`, on loopback, against one."""

import json
import sys

import pytest
import torch
from tiny import NEW, OLD, assert_same_model, command, tensors_of, tiny

import foreseg
from foreseg.data.scenes import write_scenes
from foreseg.runtime import distributed

JOB = """
import json, sys
from pathlib import Path
import torch
import foreseg
from foreseg.engine.checkpoint import Checkpoint

class Stopped(Exception):
    pass

def save_and_stop(self, done, save=Checkpoint.save):
    save(self, done)
    raise Stopped

torch.nn.Dropout.forward = lambda self, x: x  # its masks are drawn on each rank
for name, arguments, options in json.loads(Path(sys.argv[1]).read_text()):
    save = Checkpoint.save
    if options.pop("stop", False):
        Checkpoint.save = save_and_stop
    try:
        getattr(foreseg, name)(*arguments, **options)
    except Stopped:
        Checkpoint.save = save
    except foreseg.ForesegError as error:
        print("refused:", error)
"""

NO_CONTRAST = {"method": "baseline", "classes": NEW, "later_lr": 0.05, "max_entropy": 0.99}
FULL = tiny("prelearn", iterations=30, memory=4, checkpoint_seconds=0) | {"classes": OLD}


@pytest.fixture(scope="module")
def job(scenes, first_model, tmp_path_factory):
    """Runs all the calls in one job, since starting one takes longer than they do."""
    folder, first = tmp_path_factory.mktemp("ranks"), first_model("prelearn")
    write_scenes(folder / "odd", train=1, val=71, seed=1)
    calls = [
        ("add", [first, scenes, folder / "plain"], NO_CONTRAST),
        ("train", [scenes, folder / "first"], FULL),
        ("train", [scenes, folder / "resumed"], FULL | {"stop": True}),
        ("train", [scenes, folder / "resumed"], FULL),
        ("train", [scenes, folder / "halted"], FULL | {"stop": True}),
        ("train", [scenes, folder / "closed"], tiny("closed-form") | {"classes": OLD}),
        ("train", [scenes, folder / "stats"], tiny("prelearn-stats") | {"classes": OLD}),
        ("add", [folder / "stats", scenes, folder / "stats-later"], {"classes": NEW}),
        ("add", [folder / "first", scenes, folder / "later"], {"classes": NEW}),
        ("eval", [folder / "later", folder / "odd"], {"json": folder / "scores.json"}),
        ("predict", [folder / "later", folder / "odd/images/val", folder / "masks"], {}),
        ("benchmark", [scenes, folder / "study"], tiny("baseline") | {"setup": "4-1"}),
        ("train", [scenes, folder / "uneven"], tiny("finetune", batch_size=5)),
        ("train", [scenes, folder / "first"], tiny("finetune")),
    ]
    (folder / "calls.json").write_text(json.dumps(calls, default=str))
    (folder / "job.py").write_text(JOB)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    result = command(folder / "job.py", folder / "calls.json", launcher=(*torchrun, *loopback))
    assert result.returncode == 0, result.stderr
    (folder / "output.txt").write_text(result.stdout)
    return folder


def test_two_ranks_take_the_steps_that_one_takes(job, first_model, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: x)
    alone = foreseg.add(first_model("prelearn"), scenes, tmp_path / "m", **NO_CONTRAST)
    torch.testing.assert_close(tensors_of(job / "plain"), tensors_of(alone), atol=1e-5, rtol=1e-4)
    name = "weights.head.2.0.weight"
    assert (tensors_of(alone)[name] - tensors_of(first_model("prelearn"))[name]).abs().max() > 1e-3


def test_the_full_method_trains_and_records_its_ranks(job):
    model = foreseg.load(job / "later")
    assert [(step.ranks, step.synchronised_norm) for step in model.description.lineage] == [
        (2, False)
    ] * 2
    assert all(tensor.isfinite().all() for tensor in tensors_of(model.folder).values())
    assert model.read("state")["auxiliary.weight"].any()
    assert len(json.loads((job / "study/results.json").read_text())["runs"]) == 1


def test_two_ranks_resume_exactly(job):
    assert_same_model(job / "resumed", job / "first")


def test_one_rank_finishes_what_two_began(job, scenes, capsys):
    foreseg.train(scenes, job / "halted", **FULL)
    assert "Continuing from iteration 20" in capsys.readouterr().err


def test_sums_and_statistics_cover_every_image_once(job, first_model):
    torch.testing.assert_close(
        tensors_of(job / "closed"), tensors_of(first_model("closed-form")), atol=1e-3, rtol=1e-4
    )
    assert tensors_of(job / "stats")["state.areas"].sum().item() == pytest.approx(16, rel=0.01)
    assert foreseg.load(job / "stats-later").classes[-1] == "kite"


def test_each_image_is_scored_and_predicted_once(job):
    scores = json.loads((job / "scores.json").read_text())
    assert scores["confusion"] == foreseg.eval(job / "later", job / "odd").confusion.tolist()
    assert sum(map(sum, scores["confusion"])) == 71 * 128 * 128
    assert len(list((job / "masks").iterdir())) == 71


def test_every_rank_hears_of_a_refusal(job):
    output = (job / "output.txt").read_text()
    assert output.count("cannot be shared evenly by 2") == 2
    assert output.count("already holds a different model") == 2


@pytest.mark.parametrize("others_exiting", [0, 1])
def test_a_rank_that_exits_alone_does_not_wait_for_the_group(others_exiting, monkeypatch):
    """Destroying an NCCL group blocks while another rank is in a collective."""
    store, destroyed = torch.distributed.HashStore(), []
    store.add("exiting", others_exiting)
    monkeypatch.setattr(distributed, "SECONDS_TO_LEAVE", 0.05)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: destroyed.append(1))
    distributed._leave(store, ranks=2)
    assert len(destroyed) == others_exiting

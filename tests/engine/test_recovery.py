"""Nothing is lost, whenever and however a run stops."""

import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from tiny import NEW, OLD, assert_same_model, begun, command, flags, tensors_of, tiny

import foreseg
from foreseg import ForesegError
from foreseg.data import open_split
from foreseg.engine.batches import Batches
from foreseg.engine.checkpoint import Checkpoint
from foreseg.engine.run_folder import locked
from foreseg.methods.finetune import Finetune

SETTINGS = tiny("prelearn", iterations=45, checkpoint_seconds=0, memory=3)

KILLED_AT_SECOND_SAVE = """
import os, signal
from foreseg.cli import main
saves = []
def fsync(file):
    if os.fstat(file).st_size > 10**5:  # a checkpoint
        saves.append(file)
    if len(saves) == 2:
        os.ftruncate(file, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
main()
"""


def train(scenes, out, **changes):
    return foreseg.train(scenes, out, classes=OLD, **SETTINGS | changes)


@pytest.fixture(scope="module")
def unbroken(scenes, tmp_path_factory):
    return train(scenes, tmp_path_factory.mktemp("unbroken") / "model")


@pytest.fixture(scope="module")
def killed(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    arguments = "train", scenes, "--classes", OLD, "--out", folder / "model", *flags(SETTINGS)
    result = command(*arguments, launcher=(sys.executable, "-c", KILLED_AT_SECOND_SAVE))
    assert result.returncode == -signal.SIGKILL, result.stderr
    return folder


@pytest.fixture
def out(killed, tmp_path):
    """Where a run was killed in the middle of writing its second checkpoint."""
    return shutil.copytree(killed, tmp_path / "copy") / "model"


def checkpoint_of(out):
    return out.with_suffix(".unfinished") / "checkpoint-main.safetensors"


def test_a_run_killed_while_saving_ends_as_an_unbroken_one(scenes, out, unbroken, capsys):
    assert_same_model(train(scenes, out), unbroken)
    assert "Continuing from iteration 20 of 45" in capsys.readouterr().err
    assert [path.name for path in out.parent.iterdir()] == ["model"]


def test_a_run_stopped_while_replacing_a_model_loses_nothing(
    scenes, out, unbroken, first_model, monkeypatch
):
    def rename(source, target, rename=Path.rename):
        if target == out:
            raise KeyboardInterrupt
        return rename(source, target)

    shutil.copytree(first_model("finetune"), out)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        with pytest.raises(KeyboardInterrupt):
            train(scenes, out, overwrite=True)
    assert_same_model(checkpoint_of(out).with_name("replaced"), first_model("finetune"))
    assert_same_model(train(scenes, out, overwrite=True), unbroken)


def test_resuming_reads_only_the_batches_that_remain(scenes, out, monkeypatch):
    drawn, draw = [], Batches._draw
    monkeypatch.setattr(Batches, "_draw", lambda self, i: drawn.append(i) or draw(self, i))
    train(scenes, out)
    assert sorted(drawn) == list(range(20, 45))


def test_a_changed_configuration_is_refused_by_name(scenes, out):
    with pytest.raises(ForesegError, match=r"tau was 0\.\d+, now 0\.7"):
        train(scenes, out, tau=0.7)
    with pytest.raises(ForesegError, match="data was '16 images"):
        foreseg.train(open_split(scenes, "val"), out, classes=OLD, **SETTINGS)
    assert checkpoint_of(out).exists()
    assert foreseg.load(train(scenes, out, iterations=2, overwrite=True)).settings.iterations == 2


def test_a_full_disk_leaves_the_last_checkpoint(scenes, out, unbroken, monkeypatch):
    def fsync(file):
        if os.fstat(file).st_size > 10**5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    good = checkpoint_of(out).read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(ForesegError, match=r"checkpoint-main\.safetensors: No space left"):
            train(scenes, out)
    assert checkpoint_of(out).read_bytes() == good
    assert not list(checkpoint_of(out).parent.glob("*.draft"))
    assert_same_model(train(scenes, out), unbroken)


DAMAGE = {
    "cut": lambda b: b[: len(b) // 2],
    "one bit": lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named(scenes, out, damage):
    checkpoint_of(out).write_bytes(DAMAGE[damage](checkpoint_of(out).read_bytes()))
    with pytest.raises(ForesegError, match=r"checkpoint-main\.safetensors is .*damaged"):
        train(scenes, out)


def test_a_run_goes_on_without_a_damaged_cache(scenes, out, unbroken, monkeypatch):
    cache = shutil.copytree(os.environ["FORESEG_CACHE"], out.parent / "cache")
    monkeypatch.setenv("FORESEG_CACHE", str(cache))
    for entry in (cache / "visual-segments").iterdir():
        entry.write_bytes(DAMAGE["one bit"](entry.read_bytes()))
    assert_same_model(train(scenes, out), unbroken)


def test_a_second_run_on_the_same_folder_is_refused(scenes, out):
    with locked(checkpoint_of(out).parent), pytest.raises(ForesegError, match="Another run"):
        train(scenes, out)
    assert checkpoint_of(out).exists()


def poison(monkeypatch, iterations):
    """Make the images of `iterations` NaN, which reaches the loss and BatchNorm's statistics."""
    calls, forward = iter(range(999)), Finetune.forward

    def poisoned(self, batch):
        batch.images.mul_(torch.nan if next(calls) in iterations else 1)
        return forward(self, batch)

    monkeypatch.setattr(Finetune, "forward", poisoned)


def test_a_passing_non_finite_loss_is_skipped_and_counted(scenes, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, {0, 7, 21})
    model = foreseg.train(scenes, tmp_path / "m", **tiny("finetune", iterations=22))
    assert all(tensor.isfinite().all() for tensor in tensors_of(model).values())
    assert "3 iterations had a non-finite gradient" in capsys.readouterr().err


def test_a_loss_that_stays_non_finite_is_named_and_never_saved(scenes, tmp_path, monkeypatch):
    poison(monkeypatch, range(23, 999))
    saves, save = [], Checkpoint.save
    monkeypatch.setattr(
        Checkpoint, "save", lambda self, done: saves.append(done) or save(self, done)
    )
    with pytest.raises(ForesegError, match="iteration 40: the loss 'ce' was not finite"):
        foreseg.train(
            scenes, tmp_path / "m", **tiny("finetune", iterations=99, checkpoint_seconds=0)
        )
    assert saves == [20]
    assert checkpoint_of(tmp_path / "m").exists()


def test_an_existing_model_is_never_replaced_unasked(scenes, unbroken, tmp_path, capsys):
    out = shutil.copytree(unbroken, tmp_path / "model")
    train(scenes, out)
    assert "already trained" in capsys.readouterr().err
    with pytest.raises(ForesegError, match="seed was 0, now 1"):
        train(scenes, out, seed=1)
    with pytest.raises(ForesegError, match="is the input"):
        foreseg.add(out, scenes, out, classes=NEW, overwrite=True)
    assert_same_model(out, unbroken)


@pytest.mark.parametrize("name", ["model", "model.unfinished"])
def test_a_folder_that_is_not_ours_is_never_touched(scenes, tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "thesis.tex").write_text("years of work")
    with pytest.raises(ForesegError, match="Choose another --out"):
        train(scenes, tmp_path / "model", overwrite=True)
    assert (tmp_path / name / "thesis.tex").exists()


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("weights.safetensors", None, "weights.safetensors is missing"),
        ("state.safetensors", None, "state.safetensors is missing"),
        ("model.json", None, "not a model folder"),
        ("model.json", {"classes": ["background", "house"]}, "do not fit"),
        ("model.json", {"format_version": 99}, "Upgrade foreseg"),
        ("model.json", {"lineage": None}, "model.json is damaged"),
    ],
)
def test_an_incomplete_model_is_an_error(scenes, unbroken, tmp_path, part, change, message):
    path = shutil.copytree(unbroken, tmp_path / "model") / part
    if change:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path.unlink()
    with pytest.raises(ForesegError, match=message):
        foreseg.add(path.parent, scenes, tmp_path / "new", classes=NEW)


def test_batches_are_full_and_an_epoch_shows_no_image_twice(scenes, tmp_path):
    _, batches = begun(tiny("finetune", batch_size=5), open_split(scenes, "train"), tmp_path)
    epochs = [[i for b in range(start, start + 3) for i in batches.indices(b)] for start in (0, 3)]
    assert [len(set(epoch)) for epoch in epochs] == [15, 15]
    assert epochs[0] != epochs[1]

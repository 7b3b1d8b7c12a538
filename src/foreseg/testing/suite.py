"""The tests that every method must pass."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
import torch

from foreseg import Model, add, load, train
from foreseg.data import IGNORE, RgbImage, Split
from foreseg.engine.checkpoint import Checkpoint
from foreseg.engine.inference import Predictor
from foreseg.engine.loop import TrainIteration
from foreseg.engine.run_folder import RunFolder
from foreseg.methods.looping import LoopMethod
from foreseg.methods.registry import find_method
from foreseg.runtime.hardware import Hardware
from foreseg.testing.tiny import (
    NEW,
    OLD,
    assert_same_model,
    begun,
    some_scenes,
    split_of,
    tensors_of,
    tiny,
    trainer_of,
)
from foreseg.testing.two_ranks import learn_later, on_two_ranks

Values = dict[str, Any]


def _noise(seed: int = 0) -> RgbImage:
    return np.random.default_rng(seed).integers(0, 256, (40, 56, 3), dtype=np.uint8)


def _one_pixel(rest: int) -> Any:
    mask = np.full((40, 56), rest)
    mask[0, 0] = 1
    return mask


_DEGENERATE = {
    "all ignored": [(_noise(), _one_pixel(IGNORE))],
    "all of the new class": [(_noise(i), np.ones((40, 56))) for i in range(3)],
    "flat": [(np.zeros((40, 56, 3), np.uint8), _one_pixel(0))],
    "one pixel": [(_noise()[:1, :1], np.ones((1, 1)))],
}


def _needs_loop(test: Callable[..., None]) -> Callable[..., None]:
    vars(test)["needs_loop"] = True
    return test


class MethodSuite:
    """To test a method, subclass this in a test file, under a name that starts with Test."""

    method: ClassVar[Any]
    """Its name, its `.py` file, or a class that other processes can import."""
    settings: ClassVar[Values] = {}
    """Its extra settings. To compute them, override the fixture `values`."""
    same_on_two_ranks: ClassVar[bool] = False
    """Whether two ranks must match one. Not for a method with batch statistics or randomness."""

    @pytest.fixture(scope="class")
    @classmethod
    def values(cls) -> Values:
        return tiny(cls.method, **cls.settings)

    @pytest.fixture(scope="class")
    @classmethod
    def data(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Split]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FORESEG_CACHE", str(tmp_path_factory.getbasetemp() / "suite-cache"))
            patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
            yield some_scenes()

    @pytest.fixture(scope="class")
    @classmethod
    def first(cls, values: Values, data: Split, tmp_path_factory: pytest.TempPathFactory) -> Path:
        return train(data, tmp_path_factory.mktemp("first") / "m", classes=OLD, **values)

    def __init_subclass__(cls) -> None:
        """A method without a training loop does not get the loop's tests."""
        if "method" in vars(cls) and not issubclass(find_method(cls.method), LoopMethod):
            for name, test in vars(MethodSuite).items():
                if hasattr(test, "needs_loop"):
                    setattr(cls, name, None)

    def test_steps_append_their_classes_and_leave_their_input_alone(
        self, first: Path, data: Split, tmp_path: Path
    ) -> None:
        def files() -> dict[Path, bytes]:
            return {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}

        before = files()
        second = add(first, data, tmp_path / "second", classes="kite")
        model = load(add(second, data, tmp_path / "third", classes="balloon"))
        assert model.classes == ["background", "house", "tree", "car", "kite", "balloon"]
        assert model.predict(_noise()).shape == (40, 56)
        assert files() == before

    def test_a_known_class_keeps_its_id_whatever_the_new_data_numbers_it(
        self, first: Path, tmp_path: Path
    ) -> None:
        data = split_of(["Tree"], [(_noise(i), _one_pixel(1)) for i in range(2)])
        model = load(add(first, data, tmp_path / "new"))
        assert model.classes == ["background", "house", "tree", "car"]

    @pytest.mark.parametrize("case", _DEGENERATE)
    def test_degenerate_steps_stay_finite(
        self, case: str, values: Values, first: Path, tmp_path: Path, capsys: Any
    ) -> None:
        data = split_of(["thing"], _DEGENERATE[case])
        models = train(data, tmp_path / "first", **values), add(first, data, tmp_path / "later")
        assert all(t.isfinite().all() for model in models for t in tensors_of(model).values())
        assert "non-finite" not in capsys.readouterr().err

    def test_it_runs_in_bfloat16(self, first: Path, data: Split, tmp_path: Path) -> None:
        later = add(first, data, tmp_path / "later", classes=NEW, precision="bf16")
        assert all(tensor.isfinite().all() for tensor in tensors_of(later).values())

    def test_hidden_labels_have_no_effect(
        self, values: Values, first: Path, data: Split, tmp_path: Path
    ) -> None:
        blind = train(some_scenes(hidden=[4, 5]), tmp_path / "first", classes=OLD, **values)
        assert_same_model(blind, first)
        blind = add(first, some_scenes(hidden=[1, 2, 3]), tmp_path / "blind", classes=NEW)
        assert_same_model(blind, add(first, data, tmp_path / "later", classes=NEW))

    def test_the_saved_model_predicts_what_the_trained_network_does(
        self, values: Values, first: Path, data: Split, tmp_path: Path
    ) -> None:
        trainer, hardware = trainer_of(values, data, first, [4, 5]), Hardware.choose("cpu", "fp32")
        method, state = trainer.begin(hardware, RunFolder(tmp_path / "run"))
        method.learn(state)
        saved = Model(trainer.run(tmp_path / "later", "cpu"), "cpu")
        images = torch.tensor(_noise()[:32, :32]).permute(2, 0, 1)[None]
        expected = method.network.eval()(images).logits
        for frozen in saved.predictor.frozen, Predictor(method.network, hardware).frozen:
            torch.testing.assert_close(frozen(images).logits, expected, atol=1e-3, rtol=1e-3)

    @_needs_loop
    def test_a_step_that_dies_after_every_checkpoint_equals_an_unbroken_one(
        self, first: Path, data: Split, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        def later(out: str) -> Path:
            settings: Values = {"iterations_per_class": 4, "checkpoint_seconds": 0}
            return add(first, data, tmp_path / out, classes=NEW, **settings)

        saves = []

        def save_and_die(checkpoint: Checkpoint, done: int, save: Any = Checkpoint.save) -> None:
            save(checkpoint, done)
            saves.append((checkpoint.path, done))
            raise KeyboardInterrupt

        monkeypatch.setattr("foreseg.engine.loop.CHECK_EVERY", 5)  # in the middle of an epoch
        unbroken = later("unbroken")
        monkeypatch.setattr(Checkpoint, "save", save_and_die)
        while not (tmp_path / "broken").exists():
            with suppress(KeyboardInterrupt):
                later("broken")
            assert len(saves) == len(set(saves)), "some work was done twice"
        assert len(saves) > 2
        assert_same_model(tmp_path / "broken", unbroken)

    @_needs_loop
    def test_the_teacher_and_all_that_is_frozen_never_change(
        self, values: Values, first: Path, data: Split, tmp_path: Path
    ) -> None:
        method, batches = begun(values, data, tmp_path, first, [4])
        update, student = TrainIteration(method, batches), method.network
        fixed = [
            *(network.state_dict() for network in method.networks() if network is not student),
            *(list(part.buffers()) for part in method.resting()),
            [parameter for parameter in method.parameters() if not parameter.requires_grad],
        ]
        trained = [parameter for parameter in method.parameters() if parameter.requires_grad]
        before, parameters = copy.deepcopy((fixed, trained))
        update.set_lr(0.01)
        for padded in batches.training(range(2)):
            update(padded)
        torch.testing.assert_close(fixed, before, rtol=0, atol=0)
        assert not all(map(torch.equal, parameters, trained))

    @_needs_loop
    def test_an_iteration_reads_no_value_on_the_host(
        self, values: Values, first: Path, data: Split, tmp_path: Path
    ) -> None:
        """Tensors on the meta device have shapes but no values, as in a graph being captured."""
        method, batches = begun(values, data, tmp_path, first, [4])
        meta = Hardware(torch.device("meta"), torch.float32)
        for module in method.train(), *method.networks():
            meta.place(module)
        padded = next(batches.training(range(1))).to(meta.device)
        torch.stack(list(method(batches.crop(padded)).values())).sum().backward()
        assert all(p.grad.is_meta for p in method.parameters() if p.requires_grad)

    def test_two_ranks_agree(self, values: Values, first: Path, tmp_path: Path) -> None:
        if self.same_on_two_ranks:
            values = values | {"freeze_norm": True}
        rank_zero, other = on_two_ranks(values, first, tmp_path)
        torch.testing.assert_close(rank_zero, other, rtol=0, atol=0)
        assert Model(tmp_path / "first").description.lineage[0].ranks == 2
        if self.same_on_two_ranks:
            alone = learn_later(values, first, tmp_path / "alone")
            torch.testing.assert_close(rank_zero, alone, rtol=1e-3, atol=1e-5)

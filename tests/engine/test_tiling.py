import threading
import time
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from foreseg import ForesegError
from foreseg.engine import inference, tiling
from foreseg.engine.inference import PixelBudget, Predictor
from foreseg.engine.tiling import InferenceScale, LogitRows, blend_tiles, upsample_rows
from foreseg.networks.base import Network, Output
from foreseg.runtime.hardware import Hardware
from foreseg.runtime.threads import map_ahead


class Colours(Network):
    """Its classes are red, green and blue, at a stride. It asks for each image's own size."""

    def __init__(self, stride=1):
        nn.Module.__init__(self)
        self.stride, self.shapes, self.class_table = stride, [], None

    def forward(self, images):
        self.shapes.append(tuple(images.shape))
        logits = F.avg_pool2d(images.float(), self.stride) / 32
        return Output(logits, logits)

    def input_size(self, height, width):
        return height, width

    def optimise_for_inference(self, hardware):
        pass


def predictor(stride=1):
    return Predictor(Colours(stride), Hardware.choose("cpu", "fp32"))


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def channels_first(images):
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2).float()


def one_by_one(run):
    return lambda tiles: (run([tile])[0] for tile in tiles)


def at_size(rows, size):
    whole = None
    for place, band in upsample_rows(rows, size):
        whole = torch.full((band.shape[1], *size), torch.nan) if whole is None else whole
        whole[:, place] = band[0]
    return whole


sides = st.integers(1, 70)


@given(sides, sides, sides, sides)
def test_upsampling_by_rows_is_bilinear(height, width, down, across):
    logits = torch.randn(3, height, width, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(logits[None], (down, across), mode="bilinear")[0]
    torch.testing.assert_close(
        at_size(LogitRows.of(logits), (down, across)), expected, atol=1e-4, rtol=0
    )


@given(sides, sides, st.sampled_from([1, 4]), st.sampled_from([4, 8, 20]))
def test_tiles_of_a_network_without_context_equal_the_whole(height, width, stride, side):
    image, window = noise(height, width), (side, 12)

    def run(images):
        return F.avg_pool2d(channels_first(images), stride)

    rows = blend_tiles(one_by_one(run), image, window)
    padding = [(0, c * stride - s) for c, s in zip(rows.cells, image.shape, strict=False)]
    padded = np.pad(image, [*padding, (0, 0)], mode="symmetric")
    expected = F.interpolate(run([padded]), scale_factor=stride, mode="bilinear")
    found = at_size(rows, (height, width))
    torch.testing.assert_close(found, expected[0, :, :height, :width], atol=2e-3, rtol=0)


def test_tiles_that_disagree_fade_into_each_other():
    values = iter([0.0, 1.0] * 50)  # five tiles a row, so like a chessboard

    def run(images):
        return torch.full((1, 1, 64, 64), next(values))

    blended = at_size(blend_tiles(one_by_one(run), noise(256, 256), (64, 64)), (256, 256))[0]
    assert (blended.min(), blended.max()) == pytest.approx((0, 1), abs=1e-5)
    # Across an overlap of 16 pixels the steps are a sixteenth. At a seam one would be 1.
    assert max(blended.diff(dim=axis).abs().max() for axis in (0, 1)) < 1.01 / 16


def test_a_network_that_asks_for_a_huge_input_gets_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "MAX_INPUT", 5000)
    monkeypatch.setattr(tiling, "WINDOW", 48)
    images, running = [noise(40, 30), noise(90, 131), noise(20, 400), noise(40, 30)], predictor()
    found = running.each(images, lambda image: image, lambda _, p: p, confidence=True)
    for image, (mask, levels) in zip(images, found, strict=True):
        chosen = np.take_along_axis(image, mask[..., None], 2)[..., 0]
        assert (chosen == image.max(2)).all()
        expected = 255 * torch.tensor(image / 32).softmax(2).amax(2).numpy()
        assert np.abs(levels - expected).max() < 0.51
    shapes = {shape[2:] for shape in running.frozen.network.shapes}
    assert shapes == {(40, 30), (48, 48), (20, 48)}


def test_too_many_logits_for_a_row_of_tiles_are_averaged_down(monkeypatch):
    monkeypatch.setattr(tiling, "MAX_STRIP", 3 * 32 * 96 // 4)
    image = noise(64, 96)
    rows = blend_tiles(one_by_one(channels_first), image, (32, 32))
    found = torch.stack([row.clone() for row in rows.rows], 1)
    torch.testing.assert_close(found, F.avg_pool2d(channels_first([image]), 2)[0])


def test_both_ways_to_upsample_agree(monkeypatch):
    image = noise(96, 128)
    by_matrices = predictor(8).one(image, confidence=True)
    monkeypatch.setattr(inference, "LARGE_IMAGE", 0)
    by_rows = predictor(8).one(image, confidence=True)
    assert np.mean(by_rows.mask == by_matrices.mask) > 0.999
    assert np.abs(by_rows.confidence.astype(int) - by_matrices.confidence).max() <= 1


def short_side_of_192(height, width):
    return tuple(side * 192 // min(height, width) for side in (height, width))


@pytest.mark.parametrize(
    ("rule", "tile", "scale", "seen", "window"),
    [
        (short_side_of_192, None, 1, (192, 256), (192, 256)),
        (short_side_of_192, None, 2, (384, 512), (192, 256)),
        (short_side_of_192, "480x360", 1, (1920, 2560), (192, 256)),
        (short_side_of_192, 720, 1, (960, 1280), (192, 192)),
        (lambda *size: size, None, 1, (3600, 4800), (896, 896)),
        (lambda *size: size, None, 0.25, (900, 1200), (900, 1200)),
        (lambda *size: size, "512 × 256", 1, (3600, 4800), (256, 512)),
    ],
)
def test_what_the_network_sees(rule, tile, scale, seen, window):
    assert InferenceScale.of(tile, scale).plan(rule, (3600, 4800))[1:] == (seen, window)


@pytest.mark.parametrize(
    ("tile", "scale", "message"),
    [
        (0, 1, "tile is a size"),
        ("big", 1, "tile is a size"),
        (None, 0, "scale is a factor"),
        (None, float("nan"), "scale is a factor"),
        (8, 1, "larger --tile"),
    ],
)
def test_a_senseless_scale_is_refused(tile, scale, message):
    with pytest.raises(ForesegError, match=message):
        InferenceScale.of(tile, scale).plan(short_side_of_192, (3600, 4800))


def test_large_images_take_turns(monkeypatch):
    monkeypatch.setattr("foreseg.runtime.threads.worker_count", lambda: 8)
    pixel_budget, inside, lock = PixelBudget(100), [], threading.Lock()

    def work(side):
        with pixel_budget.taken((side, side)):
            with lock:
                inside.append(side)
                company = list(inside)
            time.sleep(0.005)
            inside.remove(side)
        return company

    for company in map_ahead(work, [5, 5, 50, 5, 7, 50, 7, 7, 5, 5, 5, 5]):
        assert company == [50] or sum(side**2 for side in company) <= 100


class Cramped(Colours):
    """Runs out of memory above `room` images."""

    def __init__(self, room):
        super().__init__()
        self.room = room

    def forward(self, images):
        if len(images) > self.room:
            raise torch.OutOfMemoryError
        return super().forward(images)


def masks_of(predictor, images, scale):
    return list(predictor.map(images, lambda image: image, lambda _, mask: mask, scale))


@pytest.mark.parametrize("tile", [None, 4])
def test_a_batch_that_does_not_fit_is_halved_and_no_image_is_lost(tile):
    images = [np.roll(noise(12, 16 + number % 2), number) for number in range(37)]
    cramped = Predictor(Cramped(room=5), Hardware.choose("cpu", "fp32"))
    masks = masks_of(cramped, images, InferenceScale.of(tile, 1))
    for image, mask in zip(images, masks, strict=True):
        assert (np.take_along_axis(image, mask[..., None], 2)[..., 0] == image.max(2)).all()
    assert max(shape[0] for shape in cramped.frozen.network.shapes) > 2


@pytest.mark.parametrize("tile", [None, 4])
def test_an_image_that_does_not_fit_ends_in_advice(tile):
    cramped = Predictor(Cramped(room=0), Hardware.choose("cpu", "fp32"))
    with pytest.raises(ForesegError, match="ran out of memory"):
        masks_of(cramped, [noise(8, 8)] * 3, InferenceScale.of(tile, 1))


@pytest.mark.parametrize(("gib", "images"), [(4, 4), (8, 8), (80, 32)])
def test_a_card_s_memory_sets_the_batch(gib, images):
    card = MagicMock(is_gpu=True, gpu_bytes=gib * 2**30)
    assert Predictor(Colours(), card)._batch_size((512, 512)) == images

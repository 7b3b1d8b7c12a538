"""`import`, checked against the libraries that the models come from."""

import argparse
import json
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import torchvision
from foreign_models import CLASSES, Plain, calibrated, normalised, photo
from PIL import Image
from tiny import command
from torch import nn

import foreseg
from foreseg import ForesegError
from foreseg.model.folder import write_model
from foreseg.model.foreign.checkpoints import read_weights
from foreseg.networks.imported import GraphSpec

SIZES = (70, 93), (96, 64)


@torch.no_grad()
def assert_predicts(folder, expected, sizes=SIZES):
    """`expected` gives the mask for a normalised image. All but exact ties must agree."""
    model = foreseg.load(folder)
    for size in sizes:
        mask = expected(normalised(photo(*size)))[0].numpy()
        assert len(np.unique(mask)) > 1
        assert (model.predict(photo(*size)) == mask).mean() > 0.9995


def upsampled(logits, pixels):
    return F.interpolate(logits, pixels.shape[2:], mode="bilinear")


@pytest.fixture(scope="module")
def lraspp():
    name = "lraspp_mobilenet_v3_large"
    return calibrated(torchvision.models.get_model(name, weights_backbone=None, num_classes=4))


def test_a_torchvision_checkpoint_in_half_precision_from_the_command_line(lraspp, tmp_path):
    lraspp.half()
    weights = {f"module.{name}": value for name, value in lraspp.state_dict().items()}
    weights["module.aux_classifier.4.bias"] = torch.zeros(4)
    extras = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.5)}
    torch.save({"model": weights, **extras}, tmp_path / "last.pth")
    (tmp_path / "names.txt").write_text("__background__\nhouse\ntree\ncar\n")
    options = "--architecture", "lraspp_mobilenet_v3_large", "--classes", tmp_path / "names.txt"
    result = command("import", tmp_path / "last.pth", "--out", tmp_path / "model", *options)
    lraspp.float()
    assert result.returncode == 0, result.stderr
    assert foreseg.load(tmp_path / "model").classes == CLASSES
    assert_predicts(tmp_path / "model", lambda pixels: lraspp(pixels)["out"].argmax(1))


def test_weights_of_another_architecture_are_refused(lraspp, tmp_path):
    torch.save(lraspp.state_dict(), tmp_path / "w.pt")
    for given, message in [
        ({}, "does not say what its weights are for"),
        ({"architecture": "unet"}, "add the --encoder"),
        ({"architecture": "deeplabv3_mobilenet_v3_large"}, r"w\.pt do not fit"),
    ]:
        with pytest.raises(ForesegError, match=message):
            foreseg.import_model(tmp_path / "w.pt", tmp_path / "model", classes=CLASSES, **given)
    assert not (tmp_path / "model").exists()


def test_an_smp_unet_with_one_sigmoid_output_from_its_folder(tmp_path):
    import segmentation_models_pytorch as smp

    arguments = {"encoder_weights": None, "activation": "sigmoid", "aux_params": {"classes": 2}}
    model = calibrated(smp.Unet("resnet18", decoder_channels=[8] * 5, **arguments))
    model.save_pretrained(tmp_path / "saved")
    out = foreseg.import_model(tmp_path / "saved", tmp_path / "model", classes="crack")
    assert foreseg.load(out).classes == ["background", "crack"]
    assert_predicts(out, lambda pixels: (model(pixels)[0][:, 0] > 0.5).long())


def test_an_smp_model_that_needs_round_sizes_and_aligns_corners(tmp_path):
    import segmentation_models_pytorch as smp

    options = {"encoder_output_stride": 8, "decoder_channels": 8}
    model = calibrated(smp.DeepLabV3Plus("resnet18", encoder_weights=None, classes=4, **options))
    weights = {f"model.{name}": value for name, value in model.state_dict().items()}
    torch.save({"state_dict": weights | {"loss.weight": torch.ones(4)}}, tmp_path / "w.ckpt")
    names = {"architecture": "DeepLabV3Plus", "encoder": "resnet18", "classes": CLASSES}
    out = foreseg.import_model(tmp_path / "w.ckpt", tmp_path / "model", options=options, **names)

    def padded(pixels):
        height, width = pixels.shape[2:]
        return model(F.pad(pixels, (0, -width % 8, 0, -height % 8)))[..., :height, :width].argmax(1)

    assert_predicts(out, padded)


def test_a_segformer_by_its_hub_name_keeps_its_names_size_and_normalisation(tmp_path, monkeypatch):
    import transformers

    sizes = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_attention_heads": [1, 2]}
    config = transformers.SegformerConfig(
        id2label={0: "wall", 1: "bed ", 2: "sky"},
        num_encoder_blocks=2,
        decoder_hidden_size=8,
        **sizes,
    )
    model = calibrated(transformers.SegformerForSemanticSegmentation(config))
    processor = transformers.SegformerImageProcessor(
        size={"height": 64, "width": 80}, image_mean=[0.5, 0.4, 0.3], image_std=[0.2, 0.3, 0.4]
    )
    for part in model, processor:
        part.save_pretrained(tmp_path / "saved")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "saved")
    out = foreseg.import_model("someone/segformer", tmp_path / "model", add_background=True)

    image = photo(70, 93)
    with torch.no_grad():
        outputs = model(**processor(Image.fromarray(image), return_tensors="pt"))
    (expected,) = processor.post_process_semantic_segmentation(outputs, [(70, 93)])
    assert len(expected.unique()) > 1
    assert foreseg.load(out).classes == ["background", "wall", "bed", "sky"]
    # The two libraries' resized images differ by a grey level here and there.
    assert (foreseg.load(out).predict(image) == expected.numpy() + 1).mean() > 0.99

    transformers.SegformerModel(config).save_pretrained(tmp_path / "headless")
    with pytest.raises(ForesegError, match="not a trained segmentation model"):
        foreseg.import_model(tmp_path / "headless", tmp_path / "other", add_background=True)


def test_a_module_opens_without_its_class_and_is_left_as_it_was(tmp_path):
    model = calibrated(Plain()).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    out = foreseg.import_model(nn.DataParallel(model), tmp_path / "model", classes=CLASSES)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    Image.fromarray(photo(70, 93)).save(tmp_path / "a.png")
    launcher = sys.executable, "-I", "-m", "foreseg"
    result = command("predict", out, tmp_path / "a.png", "--out", tmp_path / "o", launcher=launcher)
    assert result.returncode == 0, result.stderr
    pixels = normalised(photo(70, 93))
    expected = upsampled(model.eval()(pixels), pixels).argmax(1)[0].numpy()
    assert (np.array(Image.open(tmp_path / "o" / "a.png")) == expected).mean() > 0.9995


class Skipping(Plain):
    """Its two paths fit together only if the image's sides divide by 4."""

    def forward(self, pixels):
        with torch.no_grad():
            coarse = F.interpolate(self.backbone(pixels), scale_factor=4)
        return self.last(coarse + pixels.mean(1, keepdim=True)).log_softmax(1)


class OneSize(Plain):
    def forward(self, pixels):
        return self.last(self.backbone(pixels) + torch.linspace(0, 1, 120).view(10, 12))


class Moody(Plain):
    def forward(self, pixels):
        return super().forward(pixels if pixels.mean() > 0 else -pixels)


class Spectral(Plain):
    def forward(self, pixels):
        return super().forward(torch.fft.fft2(pixels).abs())


def test_sides_are_padded_to_what_a_module_can_take(tmp_path):
    model = calibrated(Skipping())
    out = foreseg.import_model(model, tmp_path / "model", classes=CLASSES)

    def padded(pixels):
        height, width = pixels.shape[2:]
        return model(F.pad(pixels, (0, -width % 4, 0, -height % 4)))[..., :height, :width].argmax(1)

    assert_predicts(out, padded)
    assert foreseg.load(out).predict(photo(1, 1)).shape == (1, 1)


def test_a_module_of_one_size_needs_that_size(tmp_path):
    model = calibrated(OneSize(), (40, 48))
    with pytest.raises(ForesegError, match="--size HEIGHTxWIDTH"):
        foreseg.import_model(model, tmp_path / "model", classes=CLASSES)
    out = foreseg.import_model(model, tmp_path / "model", classes=CLASSES, size="40x48")
    assert_predicts(out, lambda pixels: upsampled(model(pixels), pixels).argmax(1), [(40, 48)])
    assert foreseg.load(out).predict(photo(70, 93)).shape == (70, 93)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Moody(), "neither branches on values"),
        (Spectral(), "the operator fft_fft2"),
        (nn.Conv2d(1, 4, 1), "does not run on RGB images"),
        (nn.Sequential(Plain(), nn.Flatten()), "does not give class scores"),
    ],
)
def test_a_module_that_cannot_be_copied_is_refused(model, message, tmp_path):
    with pytest.raises(ForesegError, match=message):
        foreseg.import_model(model, tmp_path / "model", classes=CLASSES)


def test_a_copy_that_differs_is_refused(tmp_path):
    class Shifty(Plain):
        def forward(self, pixels):
            return super().forward(pixels * (2 if torch.compiler.is_exporting() else 1))

    with pytest.raises(ForesegError, match="differs from it by"):
        foreseg.import_model(calibrated(Shifty()), tmp_path / "model", classes=CLASSES)


def test_the_given_normalisation_and_short_side_hold(tmp_path):
    model = calibrated(Plain())
    given = {"mean": "0.5, 0.25, 0", "std": 0.5, "size": 48}
    out = foreseg.import_model(model, tmp_path / "model", classes=CLASSES, **given)
    small = np.array(Image.fromarray(photo(96, 64)).resize((48, 72), Image.Resampling.BILINEAR))
    logits = model(normalised(small, (0.5, 0.25, 0), (0.5, 0.5, 0.5)))
    assert_predicts(out, lambda pixels: upsampled(logits, pixels).argmax(1), [(96, 64)])


@pytest.mark.parametrize(
    ("given", "classes", "ids"),
    [
        ({"classes": "a,b,c"}, ["a", "b", "c"], [0, 1, 2, 3]),
        ({"classes": "unlabeled,a,b,c"}, ["a", "b", "c"], [0, 1, 2, 3]),
        ({"classes": "a,b,c,d", "add_background": True}, ["a", "b", "c", "d"], [1, 2, 3, 4]),
        ({"classes": "a,b,c,d", "background": "A"}, ["b", "c", "d"], [0, 1, 2, 3]),
        ({"classes": "a,b,other,d", "background": "other"}, ["a", "b", "d"], [1, 2, 0, 3]),
    ],
)
def test_ids_move_only_as_asked(given, classes, ids, tmp_path, capsys):
    model = calibrated(Plain())
    out = foreseg.import_model(model, tmp_path / "model", **given)
    assert foreseg.load(out).classes == ["background", *classes]
    assert_predicts(out, lambda x: torch.tensor(ids)[upsampled(model(x), x).argmax(1)])
    assert ("plus 1" in capsys.readouterr().err) == (ids != [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.csv", "name;id\ncar;3\ntree;2\nhouse;1\nbackground;0\n"),
        ("names.json", json.dumps(CLASSES)),
        ("config.json", json.dumps({"id2label": dict(reversed(list(enumerate(CLASSES))))})),
    ],
)
def test_class_names_from_a_file(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    out = foreseg.import_model(Plain(), tmp_path / "model", classes=str(tmp_path / name))
    assert foreseg.load(out).classes == CLASSES


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"classes": None}, "does not name its classes"),
        ({"classes": "a,b,c,d"}, "output 0 is 'a'"),
        ({"classes": "a,b,c,background"}, "--background NAME"),
        ({"classes": "background,a,b"}, "3 names for a model with 4 outputs"),
        ({"classes": "background,a,b,A"}, "listed twice"),
        ({"classes": "background,a,b,bg"}, "Only one class"),
        ({"classes": {1: "a", 2: "b", 3: "c", 4: "d"}}, "output 0 has no name"),
        ({"classes": "gone.txt"}, "does not exist"),
        ({"mean": "123.7,116.3,103.5"}, "Divide yours by 255"),
        ({"std": "1,2"}, "one number or three"),
        ({"std": 0}, "above 0"),
        ({"size": "large"}, "short side"),
        ({"architecture": "unet"}, "describes itself"),
    ],
)
def test_bad_options_are_named(given, message, tmp_path):
    with pytest.raises(ForesegError, match=message):
        foreseg.import_model(Plain(), tmp_path / "model", **{"classes": CLASSES} | given)


def test_an_existing_model_is_replaced_only_on_request(tmp_path, capsys):
    first, second = Plain(), Plain()
    for _ in range(2):
        out = foreseg.import_model(first, tmp_path / "model", classes=CLASSES)
    assert "already holds this model" in capsys.readouterr().err
    with pytest.raises(ForesegError, match="--overwrite"):
        foreseg.import_model(second, out, classes=CLASSES)
    foreseg.import_model(second, out, classes=CLASSES, overwrite=True)
    assert foreseg.load(out).read_network().classifier.bias.equal(second.last.bias)


def test_files_that_are_not_one_model_s_weights_are_refused(tmp_path):
    weights = {"classifier.bias": torch.zeros(2)}
    for content, message in [
        (Plain(), "a pickled foreign_models.Plain, and opening that would run code"),
        ({"model": weights, "ema": weights}, "several models, under 'ema.', 'model.'"),
        ({"fc.bias": torch.zeros(2)}, "It holds: fc.bias"),
    ]:
        torch.save(content, tmp_path / "w.pt")
        with pytest.raises(ForesegError, match=message):
            read_weights(tmp_path / "w.pt", "classifier")
    (tmp_path / "w.pt").write_bytes((tmp_path / "w.pt").read_bytes()[:300])
    with pytest.raises(ForesegError, match=r"w\.pt is damaged"):
        read_weights(tmp_path / "w.pt", "classifier")


@pytest.fixture(scope="module")
def plain_model(tmp_path_factory):
    out = tmp_path_factory.mktemp("plain") / "model"
    return foreseg.load(foreseg.import_model(Plain(), out, classes=CLASSES))


def first_call(operator, *args):
    call = {"name": "first", "operator": operator, "args": args}
    return lambda spec: json.dumps(spec | {"body": [call, *spec["body"]]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (first_call("from_file.default"), "is not one that foreseg runs"),
        (first_call("conv2d.__call__"), "is not one that foreseg runs"),
        (first_call("print"), "is not one that foreseg runs"),
        (first_call("pow", 9, 9**9), "no size of a tensor"),
        (first_call("round", 9, -(9**9)), "no size of a tensor"),
        (first_call("mul", [0], 9**12), "no size of a tensor"),
        (first_call("floordiv", 1, 0), "by zero"),
        (first_call("zeros.default", [10**5, 10**5]), "far larger than the image"),
        (first_call("zeros.default", [10**10, 10**10]), "overflow"),
        (first_call("repeat.default", {"value": "pixels"}, [1, 1, 99, 99]), "far larger"),
        (first_call("relu.default", {"value": "nothing"}), "nothing"),
        (lambda spec: json.dumps(spec | {"least": 10**6}), "least"),
        (lambda spec: json.dumps(spec | {"multiple": 10**6}), "multiple"),
        (lambda spec: json.dumps(spec | {"size": 10**6}), "size"),
        (lambda spec: "[" * 10**5, "recursion"),
    ],
)
def test_a_graph_that_would_run_code_or_never_end_is_refused(
    change, message, plain_model, tmp_path
):
    weights = plain_model.read("weights")
    text = change(GraphSpec.unpack(weights["blueprint"]).model_dump())
    weights["blueprint"] = torch.frombuffer(bytearray(text, "utf-8"), dtype=torch.uint8)
    write_model(tmp_path, plain_model.description, {"weights": weights})
    with pytest.raises(ForesegError, match=f"model.json: .*{message}"):
        foreseg.load(tmp_path)


@pytest.mark.parametrize(("kind", "size"), [(Plain, 48), (Skipping, None)])
def test_an_imported_model_exports_with_free_sizes(kind, size, tmp_path):
    out = foreseg.import_model(calibrated(kind()), tmp_path / "model", classes=CLASSES, size=size)
    session = onnxruntime.InferenceSession(foreseg.export(out, tmp_path / "model.onnx"))
    for image in (photo(*sides) for sides in SIZES):
        (masks,) = session.run(None, {"image": image[None]})
        assert (masks[0] == foreseg.load(out).predict(image)).mean() > 0.995


def test_a_module_that_acts_otherwise_on_large_images_is_refused(tmp_path):
    class Fickle(nn.Sequential):
        def forward(self, x):
            return super().forward(x.flip(-1) if x.shape[-1] > 300 else x)

    module = Fickle(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 1))
    with pytest.raises(ForesegError, match="cannot be imported"):
        foreseg.import_model(module, tmp_path / "m", classes="background,thing")


def test_the_confidence_of_sigmoid_outputs_is_their_own(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1), nn.Sigmoid())
    module[2].weight.data.zero_()
    module[2].bias.data.fill_(5)
    model = foreseg.import_model(module, tmp_path / "m", classes="a,b", add_background=True)
    _, confidence = foreseg.load(model).predict(np.zeros((40, 40, 3), np.uint8), confidence=True)
    assert confidence.min() > 0.99

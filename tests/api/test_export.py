import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from tiny import NEW

import foreseg
from foreseg import ForesegError
from foreseg.data import read_image
from foreseg.data.resizing import resize_image
from foreseg.methods.registry import METHODS
from foreseg.model.to_onnx import graph
from foreseg.model.to_onnx.preprocessing import resize_nodes
from foreseg.networks.deeplab import DeepLab
from foreseg.networks.frozen_vit import FrozenViT, FrozenViTSettings
from foreseg.settings import LoopSettings

ONE_METHOD_A_NETWORK = {m.network_type: name for name, m in METHODS.items() if m.continual}


def run(model, images):
    return onnxruntime.InferenceSession(model).run(None, {"image": images})


@pytest.mark.parametrize("method", ONE_METHOD_A_NETWORK.values())
def test_the_file_predicts_as_the_model_does(first_model, scenes, tmp_path, method):
    folder = first_model(method)
    if method in ("ssul", "rcil"):  # a later step changes their networks' form
        folder = foreseg.add(folder, scenes, tmp_path / "later", classes=NEW)
    file, model = foreseg.export(folder, tmp_path / "m.onnx", confidence=True), foreseg.load(folder)
    pictures = [read_image(scenes / f"images/val/val000{n}.png") for n in range(3)]
    for count, size in (1, (128, 128)), (3, (75, 181)), (1, (17, 9)), (1, (1, 1)):
        batch = np.stack([resize_image(picture, size) for picture in pictures[:count]])
        masks, confidences = run(file, batch)
        expected = model.predict(batch, confidence=True)
        assert masks.shape == batch.shape[:3]
        assert np.mean(masks == expected[0]) > 0.99
        assert np.abs(confidences - expected[1]).mean() < 0.005

    saved = onnx.load(file)
    onnx.checker.check_model(saved, full_check=True)
    assert {p.key: json.loads(p.value) for p in saved.metadata_props} == {"classes": model.classes}
    for private in str(Path(foreseg.__file__).parent), sys.prefix, "stack_trace", "auxiliary":
        assert private.encode() not in file.read_bytes()
    assert "Dropout" not in {node.op_type for node in saved.graph.node}
    assert not list(tmp_path.glob("m.onnx?*"))  # the weights are inside


@pytest.mark.parametrize(
    "network",
    [
        lambda: DeepLab(LoopSettings(backbone="test_resnet", head_width=8, crop=192), 2, "random"),
        lambda: FrozenViT(FrozenViTSettings(backbone="test_vit", patches=25), 2, "random"),
    ],
)
def test_the_graph_chooses_the_size_that_predict_does(network):
    rule = network().input_size
    image = onnx.helper.make_tensor_value_info("image", onnx.TensorProto.UINT8, [1, "h", "w", 3])
    nodes, small = resize_nodes(rule, "image", "small"), onnx.ValueInfoProto(name="small")
    model = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph(nodes, "start", [image], [small]),
        opset_imports=[onnx.helper.make_opsetid("", graph.OPSET)],
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    halves = [(24 * k, (2 * n + 1) * k) for k in range(1, 8) for n in range(12, 20)]
    for size in *halves, (1, 1), (3, 2000), (400, 7), (100, 121):
        (resized,) = session.run(None, {"image": np.zeros((1, *size, 3), np.uint8)})
        assert resized.shape[2:] == rule(*size)


def test_a_wrong_graph_replaces_nothing(first_model, tmp_path, monkeypatch):
    def build(*arguments, build=graph.build, **options):
        model = build(*arguments, **options)
        next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"
        return model

    monkeypatch.setattr(graph, "build", build)
    (tmp_path / "m.onnx").write_text("earlier")
    with pytest.raises(ForesegError, match="logits that are off"):
        foreseg.export(
            first_model("finetune"), tmp_path / "m.onnx", share=tmp_path / "copy", overwrite=True
        )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_what_cannot_be_meant_is_refused(first_model, tmp_path):
    model = first_model("finetune")
    for options, message in [
        ({}, "Say what to write"),
        ({"onnx": model / "weights.safetensors", "overwrite": True}, "part of an input"),
        ({"onnx": tmp_path}, "is not a file"),
        ({"onnx": tmp_path / "m.onnx", "with_memory": True}, "go with --share"),
        ({"share": tmp_path / "copy", "confidence": True}, "Give --onnx"),
        ({"share": model / "copy"}, "is the input"),
        ({"share": model, "overwrite": True}, "is the input"),
    ]:
        with pytest.raises(ForesegError, match=message):
            foreseg.export(model, **options)

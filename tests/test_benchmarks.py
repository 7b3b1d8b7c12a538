"""Runs each script of benchmarks/ on tiny data, and holds the results pages to their files."""

import json
import re
import shutil
from types import SimpleNamespace

import harness
import numpy as np
import pages
import pytest
import torch
from harness import run_in_process
from PIL import Image
from scipy.io import savemat
from stand_ins import shrink_defaults, skip_onnx_tracing, write_voc
from tiny import OLD

import foreseg

ROOT = pages.ROOT
SCRIPTS = {
    "check_data": "{voc} --images 20",
    "commands": "{voc} --iterations 4",
    "corrections": "{scenes} out --target house --look-alike kite",
    "deep_images": "{scenes} --train 2 --val 1",
    "demo_seeds": "out --seeds 1",
    "discovery": "{voc} out --old 18 --seeds 1 --draws 1 --most 1",
    "exported": "{voc} {model} --images 2",
    "few_images": "{scenes} out --new kite --images 1 --draws 1 --share 0.5 --ways prepared joint",
    "gpu": "--device cpu --only ^(eval|first_step)$",
    "import_and_prepare": "{scenes} {model} out --draws 1",
    "large_images": "{scenes} {model} --megapixels 0.06",
    "many_adds": "{scenes} {voc} out --adds 2",
    "memory_growth": "--images 12",
    "model_commands": "{voc} {model} {study} --images 3 --plan mib "
    "--architecture lraspp_mobilenet_v3_large",
    "same_miou": "{scenes} --setup 3-2 --iterations 10",
    "state_growth": "out --images 2 4",
    "study": "{study} --name demo --whole {scenes}",
    "train_step": "--device cpu --images 4 --repeats 1 --cases first_step plop_voc prelearn",
    "verdicts": "{scenes} out --new kite --parts house --every 3",
    "visual_segments": "{bsds} --thresholds 3",
    "ways_to_add": "{voc} out --draws 1",
}
"""The arguments of each script that writes a table."""
TESTED_APART = {
    "demo_picture",
    "gpu_checks",
    "worker",
    "harness",
    "pages",
    "plain_eval",
    "steps",
    "tutorial",
}


def run(script, *arguments):
    return run_in_process(str(ROOT / "benchmarks" / f"{script}.py"), *arguments)


def write_bsds(folder):
    """Two images of two halves, each with one human segmentation and a published map."""
    halves = np.tile(np.arange(32) // 16, (24, 1)).astype(np.uint8)
    contours = np.zeros((49, 65), np.uint8)
    contours[:, 32] = 255
    for part in "images", "groundTruth", "ucm2":
        (folder / part).mkdir(parents=True)
    for name in "ab":
        Image.fromarray(200 * halves).convert("RGB").save(folder / f"images/{name}.jpg")
        Image.fromarray(contours).save(folder / f"ucm2/{name}.png")
        people = np.array([[{"Segmentation": halves + 1}]], object)
        savemat(folder / f"groundTruth/{name}.mat", {"groundTruth": people})
    return folder


@pytest.fixture(scope="module")
def inputs(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink_defaults(monkeypatch)
        foreseg.benchmark(scenes, folder / "study", setup="3-2", method="finetune", seeds=2)
        yield SimpleNamespace(
            scenes=scenes,
            study=folder / "study",
            model=foreseg.train(scenes, folder / "model", classes=OLD, method="finetune"),
            voc=write_voc(folder / "voc", train=8, val=7),
            bsds=write_bsds(folder / "bsds500"),
        )


@pytest.fixture
def in_process(inputs, tmp_path, monkeypatch):
    """Commands run here, where the networks are tiny, and not in a process of their own."""

    def measure(*command):
        with monkeypatch.context() as patched:
            skip_onnx_tracing(patched)
            # Importing takes seconds on any network, and import_and_prepare.py does it for real.
            run_in_process(*((*command, "--help") if "import" in command else command))
        return harness.Usage(1.0, 1.0, 1.0)

    monkeypatch.setattr(harness, "measure", measure)
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_every_script_is_enrolled():
    assert {path.stem for path in ROOT.glob("benchmarks/*.py")} == {*SCRIPTS, *TESTED_APART}


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_writes_its_table(script, inputs, tmp_path):
    arguments = [word.format_map(vars(inputs)) for word in SCRIPTS[script].split()]
    run(script, *arguments, f"--results={tmp_path / 'results'}")
    tables = [json.loads(path.read_bytes()) for path in tmp_path.glob("results/*.json")]
    assert tables
    for table in tables:
        assert table["command"].startswith(f"python benchmarks/{script}.py ")
        assert table["command"].endswith(" --results=RESULTS")
        assert table["version"] == foreseg.__version__
        assert table["processor"]
        assert table["precision"] in ("bf16", "fp32")
        assert str(tmp_path.parent) not in json.dumps(table, allow_nan=False)
        assert all(
            any(isinstance(cell, float | dict) for cell in row.values()) for row in table["rows"]
        )


@pytest.mark.usefixtures("in_process")
def test_a_study_s_table_has_the_mean_and_deviation_of_its_seeds(inputs, tmp_path):
    run("study", inputs.study, "--results", tmp_path)
    scores = [run["all"] for run in json.loads((inputs.study / "results.json").read_text())["runs"]]
    (row,) = json.loads((tmp_path / "study.json").read_text())["rows"]
    expected = {"mean": np.mean(scores), "sd": np.std(scores, ddof=1)}
    assert row["3-2 all"] == pytest.approx(expected, abs=0.051)


@pytest.mark.usefixtures("in_process")
def test_the_tutorial_gets_each_command_s_output_and_no_path(inputs, tmp_path, monkeypatch):
    skip_onnx_tracing(monkeypatch)
    page = tmp_path / "tutorial.md"
    shutil.copy(ROOT / "docs/tutorial.md", page)
    before = page.read_text()
    run("tutorial", inputs.voc, "--page", page)
    after, session = page.read_text(), re.compile(r"```console\n(?:.*\\\n)*.*\n((?s:.*?))```")
    outputs = session.findall(after)
    assert len(outputs) == len(session.findall(before)) > 0
    assert all(outputs)
    assert "5 images to learn from, and 2 to test on" in after
    assert re.findall(r"(?<![\w.<])/\w\S*", after.replace("://", "")) == []


@pytest.mark.usefixtures("in_process")
def test_the_demo_s_picture_is_drawn(inputs, tmp_path):
    (tmp_path / "scenes").symlink_to(inputs.scenes)
    (tmp_path / "study").symlink_to(inputs.study)
    run("demo_picture", tmp_path, "demo.png")
    with Image.open("demo.png") as drawn, Image.open(ROOT / "docs/demo.png") as committed:
        assert drawn.size == committed.size


def test_a_command_is_measured_without_the_memory_of_this_process():
    usage = harness.measure("foreseg", "--help")
    assert usage.seconds > 0
    assert 0 < usage.peak_gib < 0.2  # PyTorch alone, which this process holds, takes more


@pytest.mark.parametrize("page", pages.generated_pages(), ids=lambda page: page.stem)
def test_a_page_s_figures_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert pages.filled(text) == text, "Run `make results`."


def test_each_table_stands_on_one_page():
    texts = (page.read_text(encoding="utf-8") for page in pages.generated_pages())
    shown = [name for text in texts for name in pages.TABLE.findall(text)]
    ours = sorted(name for name in shown if not name.startswith("paper-table-"))
    assert ours == sorted(path.stem for path in pages.RESULTS.glob("*.json"))


@pytest.mark.parametrize("path", sorted(pages.RESULTS.glob("*.json")), ids=lambda path: path.stem)
def test_a_table_names_the_script_that_measures_it(path):
    assert re.match(r"python benchmarks/(\w+)\.py", pages.read_table(path)["command"])[1] in SCRIPTS


def test_the_readme_s_figures_all_come_from_the_tables():
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    results = text.partition("## Results")[2].partition("\n## ")[0]
    assert pages.FIGURE.search(results)
    assert re.findall(r"\d+\.\d+", pages.FIGURE.sub("", results)) == []
    assert pages.filled(pages.FIGURE.sub(r"[0][\1]", text)) == text

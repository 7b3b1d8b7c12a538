import csv
import re

import pytest
from markdown_it import MarkdownIt

import foreseg
from foreseg import ForesegError
from foreseg.studies.reports import paper
from foreseg.studies.reports.runs import without_folders
from foreseg.studies.results import read_results, show_results

ADE = {"layout": "ade20k", "train_images": 20210, "test_images": 2000}


def written(*folders):
    page = foreseg.report(folders)
    texts = {kind: page.with_suffix(f".{kind}").read_text() for kind in ("html", "md", "tex")}
    texts["md"] = re.sub(" +", " ", texts["md"])  # without the columns' padding
    return list(csv.DictReader(page.with_suffix(".csv").read_text().splitlines())), texts


def test_the_spread_is_over_seeds_and_then_over_orders(entry, study_of):
    seeds = [entry("mib", seed=seed, new=new) for seed, new in enumerate([10, 20, 30])]
    rows, texts = written(study_of(*seeds, entry("mib", order="b", new=40), entry("plop", new=25)))
    figures = [(r["method"], r["order"], r["count"], r["new"], r["new_sd"]) for r in rows]
    assert figures == [
        ("mib", "default", "3", "20.0", "10.0"),
        ("plop", "default", "1", "25.0", ""),
        ("mib", "b", "1", "40.0", ""),
        ("mib", "all", "2", "30.0", "14.14"),  # of 20 and 40, not of the four runs
        ("plop", "all", "1", "25.0", ""),
    ]
    assert "| 20.0 ± 10.0 |" in texts["md"]
    assert r"& 20.0 $\pm$ 10.0 &" in texts["tex"]
    assert texts["tex"].count(r"\resizebox") == texts["tex"].count(r"\end{tabular}}") == 3
    assert "do not compare: plop." in texts["html"]


def test_the_best_is_bold_and_joint_does_not_compete(entry, study_of):
    study = study_of(entry("mib", new=31), entry("plop", new=32), entry("joint", new=70))
    _, texts = written(study)
    assert re.findall(r"\*\*([37]\d\.0)\*\*", texts["md"]) == ["32.0"]


def test_a_study_from_before_the_summaries_gets_them(entry, study_of, capsys):
    def run(method, first_iou):
        made = entry(method, "1-1", 3)
        made["iou"]["c0"] = 80.0
        made["steps"].insert(0, {"model": "gone", "iou": {"c0": 90.0, "c1": first_iou}})
        return made

    study = study_of(run("mib", 70.0), run("plop", 54.0), entry("ilt", "1-1", 3))
    rows, texts = written(study)
    figures = [(row["harmonic"], row["mean_over_steps"], row["forgetting"]) for row in rows]
    assert figures == [("40.0", "70.0", "20.0"), ("40.0", "66.0", "4.0"), ("40.0", "", "")]
    for cells in "| **70.0** | 20.0 |", "| 66.0 | **4.0** |", "| n/a | n/a |":
        assert cells in texts["md"]
    assert all("Forgetting is the mean fall" in text for text in texts.values())
    results = read_results(study)
    assert results[0]["all_without_background"] == 50  # of c1 and c2, whatever the file has
    show_results(results)
    assert re.search(r"plop\W+1-1\W+40.0\W+66.0\W+4.0", capsys.readouterr().out)


def test_a_mean_of_no_class_is_not_a_number(entry, study_of):
    rows, texts = written(study_of(entry(new=None), entry(new=None, seed=1)))
    assert (rows[0]["new"], rows[0]["old"]) == ("", "60.0")
    assert "| n/a |" in texts["md"]


def test_ade20k_has_its_150_class_mean_and_a_picture_of_its_confusion(entry, study_of):
    rows, texts = written(study_of(entry("ssul:memory=300", "100-50", 151, protocol=ADE)))
    assert (rows[0]["all_without_background"], rows[0]["paper_all"]) == ("51.0", "34.3")
    assert "150 classes" in texts["md"]
    assert "data:image/png" in texts["html"]
    assert len(texts["html"]) < 50_000


@pytest.mark.parametrize(
    ("label", "new"),
    [
        ("prelearn", "67.7"),
        ("prelearn:memory=100", "70.2"),
        ("prelearn:init=mib", "65.4"),
        ("prelearn:init=mib:affinity=false", "54.5"),
        ("baseline", "51.3"),
        ("alife:memory=1000", "55.2"),
        ("joint", "71.5"),
        ("prelearn:init=random", None),
        ("ssul:memory=20", None),
        ("finetune", None),
    ],
)
def test_each_method_gets_its_own_row_of_the_paper(entry, study_of, label, new):
    rows, texts = written(study_of(entry(label)))
    assert (rows[0]["new"], rows[0].get("paper_new")) == ("30.0", new)
    assert ("printed in the paper" in texts["html"]) == ("paper: new" in texts["md"]) == bool(new)
    assert "network or schedule" not in texts["html"]


@pytest.mark.parametrize(
    "changes",
    [
        {"protocol": {"train_images": 798}},
        {"protocol": {"test_images": 500}},
        {"protocol": {"mode": "disjoint"}},
        {"protocol": {"split": "20% hold-out of train"}},
        {"protocol": {"layout": "folders"}},
        {"order": "b"},
        {"setup": "10-10"},
    ],
)
def test_another_protocol_has_no_figure_of_the_paper(entry, study_of, changes):
    rows, texts = written(study_of(entry(**changes)))
    assert list(rows[0].items())[-1] == ("converged", "True")  # the paper's columns would follow
    assert not any("67.7" in text for text in texts.values())


def test_a_smaller_network_and_a_slip_are_named_beside_the_papers_figures(entry, study_of):
    rows, texts = written(study_of(entry("plop", "10-1", preset="cpu")))
    assert rows[0]["paper_all"] == "22.9"
    for text in rows[0]["paper_note"], *texts.values():
        assert "30.4" in text
    for text in texts.values():
        assert "backbone resnet18" in text


def test_the_papers_figures_add_up_unless_a_slip_is_noted():
    assert len(paper.figures()) == 86
    for (layout, setup, _), line in paper.figures().items():
        old, classes = int(setup.partition("-")[0]), {"voc": 20, "ade20k": 150}[layout]
        old, classes = (old + 1, classes + 1) if layout == "voc" else (old, classes)
        mean = (old * float(line["old"]) + (classes - old) * float(line["new"])) / classes
        adds_up = abs(mean - float(line["all"])) <= (0.1 if layout == "voc" else 0.25)
        assert adds_up != bool(line["slip"]), line


def test_the_parts_of_a_study_merge_and_a_repeated_run_counts_once(entry, study_of):
    here = study_of(entry(new=10))
    there = study_of(entry(new=99), entry(seed=1, new=20), entry("mib"))
    rows, texts = written(here, there)
    assert [(row["method"], row["new"]) for row in rows] == [("prelearn", "15.0"), ("mib", "30.0")]
    assert "Each run counts once" in texts["html"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"protocol": {"mode": "disjoint"}}, "different protocols.*mode was 'overlapped'"),
        ({"protocol": {"data": "4567"}}, "different protocols"),
        ({"preset": "cpu"}, "different settings for prelearn.*crop was 512, now 192"),
        ({"classes": [f"d{i}" for i in range(21)]}, "different classes"),
    ],
)
def test_runs_that_do_not_compare_are_refused(entry, study_of, other, message):
    here, there = study_of(entry()), study_of(entry(seed=1, **other))
    with pytest.raises(ForesegError, match=f"study0 and .*study1 have {message}"):
        foreseg.report([here, there])
    assert not (here / "report.html").exists()


def test_the_users_text_stays_text(entry, study_of):
    label = r"=1+$\frac$|*x*_[a](b) <script>&%#~^{"
    classes = ["background", "<img src=x>", r"$\bad{$", "猫"]
    first = {"model": "gone", "iou": dict.fromkeys(classes[:2], 70.0)}
    hostile = entry("x", "1-1", classes) | {"method": label.replace("\\", "")}
    hostile["steps"].insert(0, first)
    rows, texts = written(study_of(hostile))
    assert rows[0]["method"] == "'" + hostile["method"]
    assert not re.search("<script|<img src=x", texts["html"])
    assert r"step 2: $\bad{$" in texts["html"]
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(texts["md"])
    cells = [[(part.type, part.content) for part in token.children or []] for token in tokens]
    assert [("text", hostile["method"])] in cells
    assert (
        r"=1+\$frac\$\textbar{}{*}x{*}\_{[}a{]}(b) \textless{}script\textgreater{}\&\%\#"
        r"\textasciitilde{}\textasciicircum{}\{ & 60.0"
    ) in texts["tex"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/ada/weights.safetensors", "weights.safetensors"),
        ("recall:replay=/home/ada/web/:memory=0", "recall:replay=web:memory=0"),
        ("ada/elsewhere/weights.pt", "weights.pt"),
        (r"mib:weights=D:\ada\w.pt:lr=0.1", "mib:weights=w.pt:lr=0.1"),
        (["/home/ada/a.pt", 2], ["a.pt", 2]),
        (r"C:\Users\ada\own.py:lr=0.1", "own.py:lr=0.1"),
        ("prelearn:atrous_rates=[2, 4]", "prelearn:atrous_rates=[2, 4]"),
    ],
)
def test_paths_lose_their_folders(text, shown):
    assert without_folders(text) == shown


def test_methods_that_differ_only_in_a_folder_stay_apart(entry, study_of):
    rows, texts = written(study_of(*(entry(f"recall:replay=/{n}/web") for n in ("ada", "bob"))))
    assert [row["method"] for row in rows] == ["recall:replay=web", "recall:replay=web (2)"]
    assert not any("/ada" in text for text in texts.values())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"confusion": [[1]]}, "confusion matrix does not fit"),
        ({"old": "much"}, "old = 'much': "),
        ({"new": float("nan")}, "finite number"),
        ({"steps": []}, r"steps = \[\]: "),
        ({"protocol": None}, "valid dictionary"),
        ({"old_classes": 40}, "setup does not fit"),
    ],
)
def test_a_damaged_entry_is_named(entry, study_of, damage, message):
    with pytest.raises(ForesegError, match=f"results.json is damaged: .*{message}"):
        foreseg.report(study_of(entry() | damage))


def test_bad_arguments_are_refused(entry, study_of, tmp_path):
    study = study_of(entry())
    for arguments, options, message in [
        (tmp_path / "absent", {}, "absent does not exist"),
        (tmp_path, {}, "has neither"),
        (study / "results.json", {}, "Name its folder"),
        (study_of(), {}, "no finished run"),
        ([], {}, "Name the folder"),
        (study, {"setup": "15-1"}, "Choose from: 15-5"),
        (study, {"images": -1}, "--images"),
    ]:
        with pytest.raises(ForesegError, match=message):
            foreseg.report(arguments, **options)


def test_only_an_earlier_report_is_replaced(entry, study_of, tmp_path):
    study = study_of(entry())
    assert foreseg.report(study).read_bytes() == foreseg.report(study).read_bytes()
    (tmp_path / "paper.tex").write_text("mine")
    with pytest.raises(ForesegError, match=r"paper\.tex exists, and foreseg did not write it"):
        foreseg.report(study, tmp_path / "paper.html")
    assert (tmp_path / "paper.tex").read_text() == "mine"

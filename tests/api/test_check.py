import json

import pytest
from data.making import photo, plain, scene, write
from PIL import Image

from foreseg.api.check import check
from foreseg.errors import ForesegError


def test_check_counts_images_and_pixels(tmp_path, capsys):
    data = plain(tmp_path / "data", scene(1, 2), scene(1, 255))
    result = check(data, out=tmp_path / "out", json=tmp_path / "check.json")
    saved = json.loads((tmp_path / "check.json").read_text())
    assert saved["images"] == result.images == 2
    assert saved["pixels"] == {"background": 2 * 48 * 64 - 1024, "cat": 512, "dog": 256}
    assert (saved["ignored_pixels"], saved["class_images"]["cat"]) == (256, 2)
    assert "folders layout, 2 images" in capsys.readouterr().out
    assert (tmp_path / "out/check.html").read_text().count("data:image/jpeg") == 2


def test_problems_are_raised_after_the_sheet_and_json_are_written(tmp_path):
    data = plain(tmp_path / "data", scene(1), scene(7), b"")
    with pytest.raises(ForesegError, match="2 problems"):
        check(data, out=tmp_path / "sheet.html", json=tmp_path / "check.json")
    assert len(json.loads((tmp_path / "check.json").read_text())["problems"]) == 2
    assert "holds 7 (256 pixels)" in (tmp_path / "sheet.html").read_text()
    assert "data/masks/" in (tmp_path / "sheet.html").read_text()
    assert str(tmp_path.parent) not in (tmp_path / "sheet.html").read_text()


def test_a_cache_that_cannot_be_written_costs_only_the_sheet(tmp_path, monkeypatch, capsys):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("FORESEG_CACHE", str(tmp_path / "cache"))
    assert check(plain(tmp_path / "data", scene(1), scene(2))).images == 2
    assert "Give --out" in capsys.readouterr().err


def test_classes_may_be_one_string_with_commas(tmp_path):
    result = check(plain(tmp_path, scene(1, 2), classes=None), classes="cat, dog")
    assert list(result.pixels) == ["background", "cat", "dog"]


def test_a_missing_folder_is_a_clear_error(tmp_path):
    with pytest.raises(ForesegError, match="nowhere does not exist"):
        check(tmp_path / "nowhere")


def test_a_rotated_photo_is_listed_and_drawn_among_many(tmp_path):
    data = plain(tmp_path / "data", *[scene(1)] * 60)
    tags = Image.Exif()
    tags[274] = 3
    Image.fromarray(photo()).save(data / "images/1.jpg", exif=tags)
    result = check(data, out=tmp_path)
    assert [names for text, names in result.files.items() if "EXIF" in text] == [["1"]]
    assert 'alt="The labels of 1"' in (tmp_path / "check.html").read_text()


def test_names_stay_text_on_the_page_and_in_the_terminal(tmp_path, capsys):
    files = {
        "images/<img src=x>\udce9.jpg": photo(),
        "masks/<img src=x>\udce9.png": scene(1, 2),
        "classes.txt": "background\n<script>x</script>\n[/red]:dog:\x1b[2J",
    }
    check(write(tmp_path / "data", files), out=tmp_path, json=tmp_path / "check.json")
    page, printed = (tmp_path / "check.html").read_text(), capsys.readouterr().out
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<img src=x" not in page
    assert "[/red]:dog:\\x1b[2J" in printed

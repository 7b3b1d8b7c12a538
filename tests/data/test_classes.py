import numpy as np
import pytest
from data.making import assert_reads, notes, plain, refusal, scene, write
from hypothesis import given
from hypothesis import strategies as st

from foreseg.data import IGNORE, class_key

PETS = ("cat", "dog")
IDS = scene(1, 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "\ufeffbackground\r\ncat \r\n\r\n dog\r\n\r\n"),
        ("Classes.TXT", "# my classes\nBackground\rcat\rdog"),
        ("classes.txt.txt", "background, cat, dog"),
        ("classes.txt", "2 dog\n0 background\n1 cat"),
        ("classes.txt", "1: cat\n2: dog"),
        ("classes.csv", "Class\nbackground\ncat\ndog"),
        ("labels.txt", "__ignore__\n_background_\ncat\ndog"),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, cat\n2, dog"),
        ("classes.csv", 'sep=;\n"Name";"ID"\nbackground;0\n;\n"cat";1,0\ndog;2\n'),
        ("labelmap.txt", "# label:color_rgb\nbackground:0,0,0::\ncat:9,8,7::\ndog:7,8,9::"),
        ("foreseg.yaml", "classes: [background, cat, dog]"),
        ("foreseg.yaml", "classes: {2: dog, 1: cat}"),
    ],
)
def test_class_lists_as_people_save_them(tmp_path, name, text):
    assert_reads(write(plain(tmp_path, IDS, classes=None), {name: text}), PETS, IDS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("background\ncat\nCat ", "'Cat' is listed twice, as ids 1 and 2"),
        ("1 cat\n1 dog", "1 stands for both 'cat' and 'dog'"),
        ("background\ncat\ndog".encode("utf-16"), "UTF-8"),
        ("background\ncafé\ndog".encode("cp1252"), "UTF-8"),
        ("\n", "lists no classes"),
        ("id,name", "lists no classes"),
        ("cat\ndog", "counts from 0 or 1"),
        ("My classes\nbackground\ncat\ndog", "counts from 0 or 1"),
        ("id,name\n1,cat\nx,dog", "line 3"),
        ("\n".join(f"c{index}" for index in range(10_001)), "limit of 10,000 classes"),
        ("x" * 5 * 2**20, "limit of 4 MiB"),
    ],
    ids=lambda value: value[:12],
)
def test_a_faulty_class_list_is_named_with_its_cause(tmp_path, text, cause):
    message = refusal(plain(tmp_path, IDS, classes=text))
    assert "classes.txt" in message
    assert cause in message


def test_a_colour_table_may_be_a_spreadsheet(tmp_path):
    colours = np.array([(0, 0, 0), (64, 128, 64), (192, 0, 128)], np.uint8)
    table = "name,r,g,b\ncat,64, 128, 64\ndog,192, 0, 128\nVoid,0,0,0"
    write(plain(tmp_path, colours[IDS], classes=None), {"class_dict.csv": table})
    assert_reads(tmp_path, PETS, np.array([IGNORE, 1, 2])[IDS])


@pytest.mark.parametrize("first", [0, 1])
def test_data_without_background_gets_an_empty_one_and_is_told(tmp_path, first):
    plain(tmp_path, scene(1) + first, classes="cat\ndog")
    assert_reads(tmp_path, PETS, scene(1) + 1)
    assert "lists no background" in notes(tmp_path)


def test_background_moves_to_index_0_from_any_id(tmp_path):
    assert_reads(plain(tmp_path, IDS, classes="cat\ndog\nbackground"), PETS, (IDS + 1) % 3)


def test_background_unlabelled_and_void_stay_distinct(tmp_path):
    plain(tmp_path, scene(1, 2, 3), classes="background\nunlabeled\ncat\nvoid")
    assert_reads(tmp_path, ["cat"], scene(IGNORE, 1, IGNORE, dtype=int))
    write(tmp_path, {"classes.txt": "unlabeled\ncat\ndog\nvoid"})
    assert_reads(tmp_path, PETS, scene(1, 2, IGNORE, dtype=int))


@pytest.mark.parametrize("entry", ["background", "0"])
def test_ignoring_the_background_warns_that_no_negatives_remain(tmp_path, entry):
    assert "negatives" not in notes(plain(tmp_path, IDS))
    write(tmp_path, {"foreseg.yaml": f"ignore: [{entry}]"})
    assert_reads(tmp_path, PETS, np.array([IGNORE, 1, 2])[IDS])
    assert "no negatives remain" in notes(tmp_path)


def test_masks_with_nothing_in_them_are_refused(tmp_path):
    assert "no pixel belongs to a class" in refusal(plain(tmp_path, scene()))


def test_ids_without_names_take_the_given_ones_only_if_they_fit(tmp_path):
    assert "ids 0, 1, 2, and nothing names them" in refusal(plain(tmp_path, IDS, classes=None))
    assert "nothing names them" in refusal(tmp_path, ["cat"])
    assert_reads(tmp_path, PETS, IDS, names=PETS)


@pytest.mark.parametrize(
    ("yaml", "classes", "indices"),
    [
        ("rename: {Cat: no, dog: 007}", ["no", "007"], [0, 1, 2]),
        ("rename: {cat: dog, dog: cat}", ["dog", "cat"], [0, 1, 2]),
        ("merge: {pet: [cat, dog]}", ["pet"], [0, 1, 1]),
        ("rename: {cat: background}", ["dog"], [0, 0, 1]),
        ("ignore: cat", ["dog"], [0, IGNORE, 1]),
        ("ignore: [1]", ["dog"], [0, IGNORE, 1]),
        ("# nothing yet", PETS, [0, 1, 2]),
    ],
)
def test_the_yaml_file_renames_merges_and_ignores(tmp_path, yaml, classes, indices):
    assert_reads(plain(tmp_path, IDS, yaml=yaml), classes, np.array(indices)[IDS])


def test_the_yaml_file_may_lie_elsewhere(tmp_path):
    plain(tmp_path / "pets", IDS)
    write(tmp_path, {"one.yml": "data: pets\nmerge: {pet: [cat, dog]}"})
    assert_reads(tmp_path / "one.yml", ["pet"], scene(1, 1))


@pytest.mark.parametrize(
    ("yaml", "cause"),
    [
        ("renam: {cat: x}", "`renam` is not a key"),
        ("rename: {cow: x}", "'cow', which is not one of its classes: cat, dog"),
        ("rename: {cat: x}\nignore: [cat]", "changes 'cat' in two ways"),
        ("ignore: [cat]\nignore: [dog]", "'ignore' is given twice"),
        ("rename:\n\tcat: x", "line 2: is not valid YAML"),
        ("- cat", "should hold keys and values"),
        ("colours: {red: cat}", "'red' is not a colour"),
        ("hold_out: 20", "`hold_out` should be less than or equal to 1"),
        ("layout: kitti", "is not one of"),
        ("data: nowhere", "nowhere does not exist"),
        ("a: " + "[" * 1000, "is not valid YAML"),
    ],
    ids=lambda value: value[:12],
)
def test_a_faulty_yaml_file_is_refused_with_its_cause(tmp_path, yaml, cause):
    assert cause in refusal(plain(tmp_path, IDS, yaml=yaml))


def test_spellings_of_one_name_share_a_key():
    assert class_key(" Cafe\u0301\u00a0") == class_key("CAFÉ") != class_key("cafe")


@given(st.text())
def test_a_key_is_its_own_key(name):
    assert class_key(class_key(name)) == class_key(f" {name} ") == class_key(name)

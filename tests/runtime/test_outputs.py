import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from foreseg.errors import ForesegError
from foreseg.runtime import outputs
from foreseg.runtime.cache import Cache, digest
from foreseg.runtime.files import write_file
from foreseg.runtime.outputs import Outputs


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FORESEG_CACHE", str(tmp_path / "cache"))
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "scores.json"


def test_its_own_file_is_replaced_and_nothing_lies_beside_it(path):
    Outputs().write(path, b"first")
    Outputs().write(path, b"second")
    assert {p: p.read_bytes() for p in path.parent.iterdir()} == {path: b"second"}


@pytest.mark.parametrize("how", ["edited", "copied", "cache cleared"])
def test_any_other_file_needs_overwrite(path, tmp_path, how):
    Outputs().write(path, b"first")
    if how == "edited":
        path.write_bytes(b"fir5t")
    elif how == "copied":
        path = shutil.copy(path, tmp_path / path.name)
    else:
        shutil.rmtree(tmp_path / "cache")
    before = path.read_bytes()
    with pytest.raises(ForesegError, match=r"scores\.json exists.*--overwrite"):
        Outputs().write(path, b"second")
    assert path.read_bytes() == before
    Outputs(overwrite=True).write(path, b"second")
    assert path.read_bytes() == b"second"


def test_the_same_content_is_no_conflict_and_the_file_stays_the_user_s(path):
    path.write_bytes(b"mine")
    Outputs().write(path, b"mine")
    assert not outputs.is_own(path)


def test_an_empty_file_such_as_mktemp_makes_is_filled(path):
    path.touch()
    Outputs().write(path, b"scores")
    assert path.read_bytes() == b"scores"


def test_an_input_is_never_replaced_under_any_name(path, tmp_path):
    path.write_bytes(b"labels")
    (link := tmp_path / "link").symlink_to(path)
    (data := tmp_path / "data").mkdir()
    (data / "linked.json").symlink_to(path)
    for given, target in [
        (path, path),
        (path, link),
        (link, path),
        (path.parent, path),
        (path.parent, link),
        (data, data / "linked.json"),
    ]:
        with pytest.raises(ForesegError, match="an input"):
            Outputs(None, [1], given, overwrite=True).write(target, b"scores")
    assert path.read_bytes() == b"labels"


def test_its_own_file_in_an_input_folder_is_replaced_unless_it_is_read(path):
    Outputs(path.parent).write(path, b"first")
    Outputs(path.parent).write(path, b"second")
    with pytest.raises(ForesegError, match="is an input"):
        Outputs(path).write(path, b"third")
    assert path.read_bytes() == b"second"


def test_its_own_file_that_has_become_an_input_is_never_replaced(path):
    Outputs().write(path, b"mask")
    with pytest.raises(ForesegError, match="part of an input"):
        Outputs(path.parent, overwrite=True).write(path, b"scores")


def test_a_folder_or_a_path_through_a_file_is_refused_before_the_work(path):
    path.write_bytes(b"mine")
    with pytest.raises(ForesegError, match="is not a file"):
        Outputs(overwrite=True).check(None, path.parent)
    with pytest.raises(ForesegError, match=r"scores\.json is not a folder"):
        Outputs().check(path / "deep" / "er.json")


def test_a_file_that_the_user_did_not_name_steps_aside(path):
    path.write_bytes(b"mine")
    for _ in range(2):
        Outputs().write(Outputs().free(path), b"page")
    assert sorted(p.name for p in path.parent.iterdir()) == ["scores-2.json", "scores.json"]


def test_a_link_stays_a_link(path, tmp_path):
    (link := tmp_path / "latest.json").symlink_to(path)
    for content in b"first", b"second":
        Outputs().write(link, content)
    assert link.is_symlink()
    assert path.read_bytes() == b"second"


def test_a_fifo_is_written_into(path):
    os.mkfifo(path)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(path.read_bytes)
        Outputs().write(path, b"scores")
    assert read.result() == b"scores"
    assert path.is_fifo()


def test_standard_output_is_appended_to_where_it_is_a_log(path):
    path.write_bytes(b"log\n")
    code = "from foreseg.runtime.outputs import *; print(1); Outputs().write('/dev/stdout', b'2')"
    with path.open("ab") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert path.read_bytes() == b"log\n1\n2"


def test_a_cache_that_cannot_be_written_stops_nothing(path, tmp_path):
    (tmp_path / "cache").touch()
    Outputs().write(path, b"first")
    assert path.read_bytes() == b"first"


def test_receipts_are_bounded_and_the_latest_stay(path, monkeypatch):
    monkeypatch.setattr(outputs, "RECEIPTS", Cache("receipts", max_bytes=256 * 100))
    monkeypatch.setattr(outputs, "digest", lambda *parts: "00" + digest(*parts)[2:])  # one list
    for number in range(20):
        Outputs().write(path, b"%d" % number)
    assert (outputs.RECEIPTS.folder / "00").stat().st_size <= 100


def test_the_draft_of_a_killed_process_goes_at_the_next_write(path):
    code = (
        "import os, sys, pathlib; from foreseg.runtime.files import write_file;"
        "os.fsync = os._exit; write_file(pathlib.Path(sys.argv[1]), b'x', durable=True)"
    )
    subprocess.run([sys.executable, "-c", code, path], check=False)
    assert [p.suffix for p in path.parent.iterdir()] == [".draft"]
    Outputs().write(path, b"scores")
    assert list(path.parent.iterdir()) == [path]


def test_a_live_draft_that_another_process_deletes_is_written_again(path, monkeypatch):
    sweeps = [lambda: None, lambda: next(path.parent.iterdir()).unlink()]
    monkeypatch.setattr(os, "fsync", lambda _: sweeps.pop()())
    write_file(path, b"scores", durable=True)
    assert path.read_bytes() == b"scores"

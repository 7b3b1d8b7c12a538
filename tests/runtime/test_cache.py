import pytest

from foreseg.runtime.cache import Cache

CACHE = Cache("things", max_bytes=100)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FORESEG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", [b"", b"x" * 40])
def test_a_damaged_entry_is_a_miss_and_is_written_again(damage):
    CACHE.put("key", b"content")
    (CACHE.folder / "key").write_bytes(damage)
    assert CACHE.get("key") is None
    CACHE.put("key", b"content")
    assert CACHE.get("key") == b"content"


def test_a_cache_that_cannot_be_written_warns_once(folder, capsys):
    folder.touch()
    for key in "ab":
        CACHE.put(key, b"content")
        assert CACHE.get(key) is None
    CACHE.trim()
    assert capsys.readouterr().err.count("Going on without the cache") == 1

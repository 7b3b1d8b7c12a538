import functools
import gc
import os
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # the tests expect the CPU's preset and exact repeats

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

REAL_DATA = Path(os.environ.get("FORESEG_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_configure(config):
    config.addinivalue_line("markers", "real_data: reads the data sets in $FORESEG_TEST_DATA")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports create stays for good, so the garbage collector need never visit it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # so that `-m real_data` sees the marker
def pytest_collection_modifyitems(config, items):
    real = [item for item in items if "real_data" in item.fixturenames]
    for item in real:
        item.add_marker("real_data")
    if not REAL_DATA.is_dir():
        config.hook.pytest_deselected(items=real)
        items[:] = [item for item in items if item not in real]


def skipped_tests(config):
    """The ids of the tests that skipped, by reason."""
    by_reason = defaultdict(list)
    for report in config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped", []):
        by_reason[report.longrepr[2].removeprefix("Skipped: ")].append(report.nodeid)
    return by_reason


def pytest_sessionfinish(session):
    is_xdist_worker = hasattr(session.config, "workerinput")
    if not is_xdist_worker and skipped_tests(session.config):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    write = terminalreporter.write_line
    if not REAL_DATA.is_dir():
        write(f"Tests marked real_data are deselected: no {REAL_DATA}. Set FORESEG_TEST_DATA.")
    for reason, tests in skipped_tests(config).items():
        for test in tests:
            write(f"FAILED {test} - no test may skip: {reason}", red=True)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FORESEG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """No test cuts the power. Those about a failed or interrupted write bring their own `fsync`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets. Without it, the tests that use it are deselected."""
    return REAL_DATA


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small, fully labelled data set in the plain layout."""
    from foreseg.data.scenes import write_scenes

    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, train=16, val=6)
    return folder


@pytest.fixture(scope="session")
def first_model(scenes, tmp_path_factory):
    """Gives a method's first model, of the old classes. Each is trained once."""
    from tiny import OLD, tiny

    import foreseg

    @functools.cache
    def trained(method):
        out = tmp_path_factory.mktemp(method) / "model"
        return foreseg.train(scenes, out, classes=OLD, **tiny(method))

    return trained


@pytest.fixture(scope="session")
def replay(tmp_path_factory):
    """Unlabelled images in a folder for each class of the scenes."""
    import numpy as np
    from PIL import Image

    from foreseg.data.scenes import CLASSES, draw_scene

    folder, rng = tmp_path_factory.mktemp("replay"), np.random.default_rng(7)
    for name in CLASSES[1:]:
        (folder / name.title()).mkdir()
        for number in range(2):
            Image.fromarray(draw_scene(rng)[0]).save(folder / name.title() / f"{number}.png")
    return folder

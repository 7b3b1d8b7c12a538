import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from tiny import cli, command
from typer.main import get_command

import foreseg
from foreseg.cli import app
from foreseg.methods.registry import BUILT_IN
from foreseg.studies.config import StudyConfig

COMMANDS = get_command(app).commands
RELEASED = Path(__file__).parents[1] / "released/v1/closed-form"


def received(*words):
    """What the command passes to its Python function."""
    with patch.object(foreseg, COMMANDS[words[0]].callback.__name__) as function:
        assert cli(*words).returncode == 0
    return function.call_args.kwargs


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_has_help_and_is_a_parameter_with_the_same_default_or_a_setting(name):
    accepted = inspect.signature(getattr(foreseg, COMMANDS[name].callback.__name__)).parameters
    settings = {field for method in BUILT_IN.values() for field in method.schema.model_fields}
    for option in COMMANDS[name].params:
        assert option.help, option.name
        if option.name in accepted:
            assert option.required or str(option.default) == str(accepted[option.name].default)
        elif option.name not in ("quiet", "assignments"):
            assert any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
            assert option.name in {*settings, *StudyConfig.model_fields}
            assert option.default is None  # or it would override the config file


def test_what_is_given_reaches_the_function_and_nothing_else():
    words = "benchmark d --out o --no-report --seed 0 --order a --order b --set lr=0.5 --quiet"
    assert received(*words.split()) == {
        "data": Path("d"),
        "out": Path("o"),
        "report": False,
        "seed": 0,
        "order": ["a", "b"],
        "lr": 0.5,
        "dry_run": False,
    }


def test_pairs_and_lists_are_parsed():
    assert received("add", "m", "d", "--out", "o", "--carved", "a-b=no")["carved"] == {"a-b": "no"}
    assert received("import", "m", "--out", "o", "--option", "depth=4")["options"] == {"depth": 4}
    assert received("check", "d", "--classes", "a,b")["classes"] == "a,b"
    words = "train", "d", "--out", "o", "--classes", r"tv\, monitor,cat"
    assert received(*words)["classes"] == ["tv, monitor", "cat"]


@pytest.mark.parametrize("words", [[], ["predict"]])
def test_help_shows_no_value_for_a_flag(words):
    assert re.search(r"--quiet +Show only", cli(*words, "--help").stdout)


def test_json_on_standard_output_is_all_that_is_there():
    result = command("info", RELEASED, "--json", "/dev/stdout")
    assert json.loads(result.stdout)["method"] == "closed-form"
    assert "1. closed-form" in result.stderr


def test_a_reader_that_leaves_is_no_failure():
    read, write = os.pipe()
    os.close(read)
    for more in [], ["--json", "/dev/stdout"]:
        words = sys.executable, "-m", "foreseg", "info", RELEASED, *more
        assert subprocess.run(words, stdout=write, stderr=write).returncode == 0
    os.close(write)


@pytest.mark.parametrize(
    ("words", "shown", "unwanted"),
    [
        (["--help"], "benchmark", {"torch", "numpy"}),
        (["--version"], f"foreseg {foreseg.__version__}\n", {"torch", "numpy"}),
        (["info", RELEASED], "1. closed-form", {"torch"}),
    ],
    ids=["help", "version", "info"],
)
def test_quick_commands_do_not_load_pytorch(words, shown, unwanted):
    result = command(*words, launcher=(sys.executable, "-X", "importtime", "-m", "foreseg"))
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert shown in result.stdout
    assert "typer" in imported
    assert not imported & unwanted

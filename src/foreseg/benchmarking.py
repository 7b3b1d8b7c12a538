"""`benchmark`: the paper's protocol on fully labelled data."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import foreseg
from foreseg import ranks
from foreseg.configuration import explicit_values
from foreseg.console import say
from foreseg.data import Data
from foreseg.errors import ForesegError
from foreseg.hardware import Hardware
from foreseg.studies import estimate
from foreseg.studies.design import read_design
from foreseg.studies.folder import Study
from foreseg.studies.plan import Run, find_entrants, find_orders, outline, plan_runs
from foreseg.studies.protocol import Protocol
from foreseg.studies.results import Result, show_results


def benchmark(
    data: Data,
    out: str | Path,
    *,
    study: str | Path | None = None,
    job: str | None = None,
    dry_run: bool = False,
    config: str | Path | None = None,
    device: str | None = None,
    **options: Any,
) -> list[Result]:
    """Run each method through each setup, in each order and with each seed, and score it.

    `options` win over the `config` file, which wins over the `study`, a file or a ready-made one:

    - `setup`, `method` and `order` take one or several. "name:setting=value" is a variant.
    - `seeds` is how many there are, from `seed` on. `disjoint` keeps later classes out of a step.
    - With `holdout`, a fifth of the training images is scored instead of `val`, and not trained on.
    - `scored` is "step", "last" or "epoch". With `report`, it ends by writing one.
    - `preset`, and settings, which go to each method that knows them.

    `job`, such as "2/4", takes a share of the runs. Returns this call's entries of
    `out/results.json`; those of earlier calls stay in the file, and their models are reused.
    A `dry_run` writes nothing, and returns the work that is left and its estimated seconds.
    """
    design, settings = read_design(study, explicit_values(config, options))
    methods = list(design.method)
    for method, setting in design.only_with.items():
        if method in methods and setting not in settings:
            methods.remove(method)
            say(f"{method} is left out. It needs --set {setting}=FOLDER.")
    if not methods:
        raise ForesegError("No method is left to run.")
    hardware = Hardware.choose(device)
    preset = design.preset or ("paper" if hardware.is_gpu else "cpu")
    protocol = Protocol.open(data, holdout=design.holdout, disjoint=design.disjoint)
    entrants = find_entrants(methods, preset, protocol.train.layout, settings)
    orders = find_orders(design.order, protocol.train)
    setups = list(dict.fromkeys(design.setup))
    runs = _share(plan_runs(entrants, setups, orders, design.seeds, protocol), job)
    outlines = {s: outline(s, protocol, hardware) for s in dict.fromkeys(r.taught for r in runs)}
    for run in runs:
        for step in outlines[run.taught]:
            run.entrant.method.check(run.entrant.settings, step)

    folder = Study(Path(out), protocol, design.scored, device)
    if dry_run:
        folder.check(entrants)
        return estimate.dry_run(folder, runs, outlines)
    source = Path(data) if isinstance(data, str | Path) else None
    ranks.on_leader(lambda: folder.enter(entrants, source))
    if results := folder.work(runs):
        show_results(results)
    if design.report and len(results) == len(runs) > 0:
        foreseg.report(out, device=device)
    return results


def _share(runs: Sequence[Run], job: str | None) -> Sequence[Run]:
    """An unbroken stretch, since runs that are near each other share their first steps."""
    numbers = re.fullmatch(r"(\d+)/(\d+)", job or "1/1")
    number, count = map(int, numbers.groups()) if numbers else (0, 0)
    if not 1 <= number <= count:
        raise ForesegError(
            f"Write the job as its number and their count, such as 2/4, not {job!r}."
        )
    return runs[(number - 1) * len(runs) // count : number * len(runs) // count]

"""What `add` and `prepare` share: a model reaches `--out` only if its verdict lets it."""

import json
from pathlib import Path

from foreseg.errors import ForesegError, GateError
from foreseg.model.description import ModelDescription
from foreseg.model.folder import Model
from foreseg.model.verdict import ModelPath, Verdict
from foreseg.runtime import distributed
from foreseg.runtime.outputs import Outputs


def check_limit(name: str, limit: float | None) -> None:
    if limit is not None and not 0 <= limit <= 100:
        raise ForesegError(f"{name} is in percent, 0 or more and at most 100, not {limit}.")


def check_accepted(model: Model, allow_rejected: bool) -> None:
    if (reasons := model.description.rejected) and not allow_rejected:
        raise ForesegError(
            f"{model.source.name} was rejected: {reasons[0]}\n"
            "To build on it all the same, give --allow-rejected."
        )


def check_json(json_file: str | Path | None, out: Path, outputs: Outputs) -> None:
    if json_file is not None and Path(json_file).resolve().is_relative_to(out.resolve()):
        raise ForesegError(
            f"{json_file} is in {out}, which a rejected model leaves alone. Choose another --json."
        )
    outputs.check(json_file)


def marked(description: ModelDescription, verdict: Verdict) -> ModelDescription:
    """`description`, with the reasons for the model's rejection if there are any."""
    reasons = verdict.problems if verdict.passed is False else []
    return description.model_copy(update={"rejected": reasons})


def unchanged(**limits: float | None) -> Verdict:
    """The verdict on a step that changed nothing."""
    given = {name: limit for name, limit in limits.items() if limit is not None}
    caution = "The step changed nothing, so there was nothing to judge."
    return Verdict(passed=True if given else None, cautions=[caution], limits=given)


def conclude(
    verdict: Verdict, folder: Path, out: Path, outputs: Outputs, json_file: str | Path | None
) -> ModelPath:
    """Hand over the `verdict` on the model in `folder`, which was meant for `out`."""
    verdict.model = folder
    if json_file is not None:
        content = json.dumps(verdict.model_dump(), indent=2, default=str).encode() + b"\n"
        distributed.on_rank_zero(lambda: outputs.write(json_file, content))
    if verdict.passed is False:
        where = f"The rejected model is {folder}, and {out} is as it was."
        if folder == out:
            where = f"An earlier command wrote this model to {out}, where it stays."
        raise GateError("\n".join([*verdict.problems, where]), verdict)
    result = ModelPath(folder)
    result.verdict = verdict
    return result

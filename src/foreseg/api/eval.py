"""`eval`: how well a model segments labelled images."""

from json import dumps
from pathlib import Path

from foreseg.data import Data, SplitName, open_for_testing, open_split
from foreseg.data.scenario import Names, split_names
from foreseg.data.used_files import used_files
from foreseg.engine.metrics import Scores
from foreseg.engine.tiling import InferenceScale
from foreseg.model.folder import Model, opened
from foreseg.model.scoring import protocol_name, score, without_freed, without_trained
from foreseg.runtime import distributed
from foreseg.runtime.outputs import Outputs


def eval(
    model: str | Path | Model,
    data: Data,
    *,
    split: SplitName | None = None,
    classes: Names | None = None,
    tile: int | str | None = None,
    scale: float = 1.0,
    json: str | Path | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Scores:
    """Evaluate a model on whole images, and print each class's IoU.

    Args:
        model: A model folder, a Hub name or a loaded model.
        data: A labelled data set. Its classes are matched with the model's by name.
        split: "train", "val", "test" or "all". By default `val`, or else `test`, or else all the
            images; in each case without those that the model was trained on.
        classes: Class names, for data that does not give any.
        tile: As in `predict`.
        scale: As in `predict`.
        json: Also write the scores to this file.
        device: "cpu", "cuda" or "cuda:N". A loaded model keeps its own.
        overwrite: Replace the file `json` even if foreseg did not write it.

    Returns:
        IoU per class, mIoU of the old, new and all classes, and the confusion matrix.
    """
    view, loaded = InferenceScale.of(tile, scale), opened(model, device)
    outputs = Outputs(loaded.folder, data, referred=used_files(data), overwrite=overwrite)
    outputs.check(json)
    names = split_names(classes) or None
    if split is None:
        images = without_trained(
            loaded, open_for_testing(data, names=names, conversion=loaded.conversion)
        )
    else:
        images = open_split(data, split, names=names, conversion=loaded.conversion)
    scores = without_freed(score(loaded, images, protocol_name(tile, scale), view))
    if json is not None:
        content = dumps(scores.as_json(), indent=2).encode()
        distributed.on_rank_zero(lambda: outputs.write(json, content))
    scores.show()
    return scores

"""`load`: a model to predict with."""

from pathlib import Path

from foreseg.model.folder import Model, opened_for_use


def load(model: str | Path | Model, device: str | None = None) -> Model:
    """Load a model to predict with. No code from its folder is run.

    Args:
        model: A model folder, or a Hub name such as "owner/name". A loaded model is returned as is.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.

    Raises:
        ForesegError: It is no model, or its files are damaged.
    """
    loaded = opened_for_use(model, device)
    _ = loaded.predictor  # damaged weights should show now, not at the first image
    return loaded

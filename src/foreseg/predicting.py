"""`predict`: masks for image files."""

import io
from collections import defaultdict
from pathlib import Path

from PIL import Image

from foreseg import ranks
from foreseg.console import say, track
from foreseg.data import class_key, find_images, read_image
from foreseg.data.sample import Mask
from foreseg.errors import ForesegError
from foreseg.files import write_file
from foreseg.model import Model
from foreseg.pictures import encode_mask, overlay


def predict(
    model: str | Path | Model,
    images: str | Path,
    out: str | Path,
    *,
    overlays: bool = False,
    device: str | None = None,
) -> list[Path]:
    """Write `out/<stem>.png`, the class ids at the image's own size, for a file or a folder.

    Subfolders of `images` are mirrored in `out`. With `overlays`, `out/overlays/<stem>.jpg` shows
    the classes in colour on the image. Returns the masks' paths.
    """
    loaded = model if isinstance(model, Model) else Model(model, device)
    folder = Path(out)
    targets = ranks.on_leader(lambda: _targets(Path(images), folder))

    def save(source: Path, mask: Mask) -> None:
        write_file(folder / targets[source], encode_mask(mask, len(loaded.classes)))
        if overlays:
            content = io.BytesIO()
            Image.fromarray(overlay(read_image(source), mask)).save(content, "JPEG", quality=90)
            write_file(
                folder / "overlays" / targets[source].with_suffix(".jpg"), content.getvalue()
            )

    saved = loaded.predictor.map(list(targets), read_image, save)
    written = sum(1 for _ in track(saved, "Predicting", len(targets) // ranks.count()))
    say(f"Wrote {sum(ranks.gather(written))} masks to {folder}.")
    return [folder / target for target in targets.values()]


def _targets(images: Path, out: Path) -> dict[Path, Path]:
    """Each image's mask, relative to `out`. No two are the same, and none replaces an input."""
    root = images if images.is_dir() else images.parent
    sources = find_images(images)
    if out.resolve() != root.resolve() and out.resolve().is_relative_to(root.resolve()):
        sources = [
            s for s in sources if s == images or not s.resolve().is_relative_to(out.resolve())
        ]
    if not sources:
        raise ForesegError(f"There is no image in {images}.")
    targets = {source: source.relative_to(root).with_suffix(".png") for source in sources}
    inputs = {source.resolve() for source in sources}
    sharing = defaultdict(list)
    for source, target in targets.items():
        sharing[class_key(str(target))].append(str(source))  # some disks ignore case
        if (out / target).resolve() in inputs:
            raise ForesegError(
                f"A mask would replace the image {out / target}. Choose another --out."
            )
    if clashes := [" and ".join(names) for names in sharing.values() if len(names) > 1]:
        raise ForesegError("These images would share a mask. Rename one:\n" + "\n".join(clashes))
    return targets

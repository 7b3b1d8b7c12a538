"""Small data sets on disk, and ways to read them back."""

import json

import numpy as np
import pytest
from PIL import Image

from foreseg.data.dataset import open_split, scan_dataset
from foreseg.errors import ForesegError

HEIGHT, WIDTH = 48, 64
CLASSES = "background\ncat\ndog\n"


def scene(*values, dtype=np.uint8):
    """Zeros with a block of each value, side by side and off centre."""
    mask = np.zeros((HEIGHT, WIDTH), dtype)
    for place, value in enumerate(values):
        mask[8:24, 8 + 16 * place : 24 + 16 * place] = value
    return mask


def photo(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


def disc(inside, outside=0):
    """A disc with anti-aliased edges, in grey or in colour."""
    rows, columns = np.ogrid[: 4 * HEIGHT, : 4 * WIDTH]
    on = (rows - 90) ** 2 + (columns - 120) ** 2 < 70**2
    large = np.where(on[..., None], inside, outside).astype(np.uint8).squeeze()
    return np.array(Image.fromarray(large).resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))


def indexed(mask, colours):
    image = Image.fromarray(mask)
    image.putpalette(np.ravel(colours).tolist())
    return image


def write(root, files):
    """Save text, bytes, JSON, arrays and Pillow images under `root`."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict | list):
            content = json.dumps(content)
        if isinstance(content, str):
            content = content.encode()
        if path.suffix == ".npy" and isinstance(content, np.ndarray):
            np.save(path, content)
            continue
        if isinstance(content, np.ndarray):
            content = Image.fromarray(content)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            content.save(path)
    return root


def plain(root, *masks, classes=CLASSES, suffix=".png", yaml=None):
    """The plain layout, with images called 0, 1 and so on."""
    files = {"classes.txt": classes, "foreseg.yaml": yaml}
    for index, mask in enumerate(masks):
        files |= {f"images/{index}.jpg": photo(index), f"masks/{index}{suffix}": mask}
    return write(root, {name: content for name, content in files.items() if content is not None})


def masks_of(data, names=None):
    return [sample.read_mask() for sample in open_split(data, "train", names=names).samples]


def names_in(data, split):
    return [sample.name for sample in open_split(data, split).samples]


def assert_reads(data, classes, *masks, names=None):
    """The training split has these foreground classes and exactly these masks."""
    split = open_split(data, "train", names=names)
    assert split.classes == ("background", *classes)
    for sample, expected in zip(split.samples, masks, strict=True):
        np.testing.assert_array_equal(sample.read_mask(), expected)
        assert sample.read_mask().dtype == np.int16
        assert sample.present == {value for value in np.unique(expected) if value > 0}


def notes(data, names=None):
    return "\n".join(text for _, text in scan_dataset(data, names).findings.messages())


def answers(data, names=None):
    """Each foreseg.yaml that the refusal of `data` offers, as printed."""
    return refusal(data, names).split("\n\n")[1:]


def refusal(data, names=None):
    with pytest.raises(ForesegError) as caught:
        open_split(data, "train", names=names)
    return str(caught.value)

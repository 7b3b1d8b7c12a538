"""Train and score the default method on the same scenes, saved at several depths.

    python benchmarks/deep_images.py CAMVID [--train 20] [--val 20]

The images are evenly spaced in their splits. A deep copy gets noise below one 8-bit level, so that
it is no multiple of the original, and one pixel in 2,000 is hot. A thermal copy is the grey image
as counts from 7,300 to 7,900. "Whole range" reads a copy from 0 to 65,535, as format version 1 did.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile
from harness import Row, parser_for, scratch_folder, write_table
from PIL import Image

import foreseg
from foreseg.data import Sample, open_train_and_val
from foreseg.data.mask_files import encode_mask
from foreseg.runtime.grouping import spaced

HOT_SHARE = 1 / 2000
CASES = [
    ("8-bit RGB", "RGB", None, ""),
    ("10-bit RGB", "RGB", (0, 1023), ""),
    ("12-bit RGB", "RGB", (0, 4095), ""),
    ("16-bit RGB", "RGB", (0, 65535), ""),
    ("10-bit RGB, whole range", "RGB", (0, 1023), "value_range: [0, 65535]"),
    ("8-bit grey", "L", None, ""),
    ("thermal counts", "L", (7300, 7900), ""),
]
"""Each one's label, Pillow mode, the values of black and white if it is deep, and foreseg.yaml."""


def write_split(
    root: Path, split: str, samples: Sequence[Sample], mode: str, ends: tuple[int, int] | None
) -> None:
    rng = np.random.default_rng(0)
    for part in "images", "masks":
        (root / part / split).mkdir(parents=True)
    for number, sample in enumerate(samples):
        pixels = np.array(Image.fromarray(sample.read_image()).convert(mode))
        if ends:
            levels = (pixels + rng.uniform(-0.5, 0.5, pixels.shape)).clip(0, 255)
            pixels = np.rint(np.interp(levels, (0, 255), ends)).astype(np.uint16)
            pixels[rng.random(pixels.shape[:2]) < HOT_SHARE] = 65000
        tifffile.imwrite(root / f"images/{split}/{number}.tif", pixels)
        (root / f"masks/{split}/{number}.png").write_bytes(encode_mask(sample.read_mask(), 255))


def main() -> None:
    parser = parser_for(__doc__, "data")
    parser.add_argument("--train", type=int, default=20, help="how many images to train on")
    parser.add_argument("--val", type=int, default=20, help="how many images to score")
    options = parser.parse_args()
    train, val = open_train_and_val(options.data)
    splits = {
        "train": spaced(train.samples, options.train),
        "val": spaced(val.samples, options.val),
    }
    rows: list[Row] = []
    with scratch_folder() as work:
        for number, (label, mode, ends, config) in enumerate(CASES):
            data = work / f"data{number}"
            for split, samples in splits.items():
                write_split(data, split, samples, mode, ends)
            (data / "classes.txt").write_text("\n".join(train.classes))
            (data / "foreseg.yaml").write_text(f"exact_edges: true\n{config}")
            first, scored = open_train_and_val(data)
            model = foreseg.load(foreseg.train(first, work / f"model{number}"))
            found = model.conversion.value_range
            ends_found = "{:,g} to {:,g}".format(*found.ends) if found else None
            miou = foreseg.eval(model, scored).miou
            rows.append({"images": label, "range": ends_found, "mIoU": miou})
    counts = {split: len(samples) for split, samples in splits.items()}
    note = "Trained on {train} images and scored on {val}, once each.".format_map(counts)
    write_table(options, rows, note=note)


if __name__ == "__main__":
    main()

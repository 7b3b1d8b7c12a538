"""Draw the README's picture from a finished demo.

foreseg demo --out demo --seed SEED    # the median one, which demo_seeds.py names
python benchmarks/demo_picture.py demo docs/demo.png
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

import foreseg
from foreseg.data import open_split
from foreseg.data.mask_files import palette
from foreseg.drawing.overlays import overlay

SCENES = 2


def main(demo: Path, target: Path) -> None:
    runs = json.loads((demo / "study/results.json").read_bytes())["runs"]
    val = open_split(demo / "scenes", "val")
    # Chosen by their labels alone: the first scenes with the most classes.
    samples = sorted(val.samples, key=lambda sample: -len(sample.present))[:SCENES]
    images = [sample.read_image() for sample in samples]
    masks = {"truth": [sample.read_mask() for sample in samples]}
    for run in runs:
        title = "{method}\nold {old:.1f}, new {new:.1f}".format_map(run)
        masks[title] = foreseg.load(demo / "study" / run["model"]).predict(images)
    greys = [image.mean(2, keepdims=True).astype(np.uint8).repeat(3, 2) for image in images]
    columns = {"scene": images} | {t: list(map(overlay, greys, m)) for t, m in masks.items()}

    figure = Figure(figsize=(9, 1.8 * SCENES + 0.85), dpi=100, layout="constrained")
    grid = figure.subplots(SCENES, len(columns), squeeze=False)
    for column, (title, tiles) in zip(grid.T, columns.items(), strict=True):
        column[0].set_title(title, fontsize=11)
        for axes, tile in zip(column, tiles, strict=True):
            axes.imshow(tile)
            axes.set_axis_off()
    colours, old_classes = palette(len(val.classes)) / 255, runs[0]["old_classes"]
    keys = [
        Patch(color=colours[index], label=f"{name} ({'old' if index < old_classes else 'new'})")
        for index, name in enumerate(val.classes)
    ]
    figure.legend(handles=keys[1:], loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(target)
    with Image.open(target) as drawn:
        few_colours = drawn.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3)
    few_colours.save(target, optimize=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

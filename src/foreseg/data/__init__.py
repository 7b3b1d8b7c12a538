"""Reading data sets into samples, and the scenarios and transforms that apply to them.

`dataset` runs the stages: `readers` list a format's images and labels, `mask_stats` opens each
file once, `label_mapping` matches the stored values to class names, and `labelling` builds samples.
"""

from foreseg.data.dataset import Data, SplitName, open_for_testing, open_split, open_train_and_val
from foreseg.data.holdout import hold_out
from foreseg.data.images import as_rgb, find_images, read_image
from foreseg.data.names import class_key
from foreseg.data.sample import BACKGROUND, IGNORE, Mask, RgbImage, Sample, Split

__all__ = [
    "BACKGROUND",
    "IGNORE",
    "Data",
    "Mask",
    "RgbImage",
    "Sample",
    "Split",
    "SplitName",
    "as_rgb",
    "class_key",
    "find_images",
    "hold_out",
    "open_for_testing",
    "open_split",
    "open_train_and_val",
    "read_image",
]

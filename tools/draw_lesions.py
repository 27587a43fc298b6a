"""Draws the README's figure: validation images at five percentiles of Dice, with both outlines.

python tools/draw_lesions.py ISIC2017 docs/lesions.jpg
"""

import sys
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw

from edgeseg import Segmenter
from edgeseg.data.cases import read_case
from edgeseg.data.layouts.detection import find_dataset
from edgeseg.metrics.overlap import compute_case_dice
from edgeseg.reporting.overlays import draw_comparison

PERCENTILES = (10, 30, 50, 70, 90)

if __name__ == "__main__":
    data_directory, output_path = map(Path, sys.argv[1:])
    segmenter, panels = Segmenter("mambaulite_isic2017"), []
    for case in find_dataset(data_directory, "picture").splits["val"]:
        image, reference = read_case(case, "picture", segmenter.labels)
        prediction = segmenter(image.pixels)
        score = compute_case_dice(reference, prediction, segmenter.labels)
        panel = draw_comparison(image, reference, prediction, 256)
        PIL.ImageDraw.Draw(panel).text((6, 4), f"Dice {score:.2f}", font_size=15, stroke_width=2, stroke_fill="black")
        panels.append((score, panel))
    panels.sort(key=lambda item: item[0])
    selected = [panels[len(panels) * percentile // 100][1] for percentile in PERCENTILES]
    PIL.Image.fromarray(np.hstack(selected)).save(output_path, quality=90, subsampling=0)

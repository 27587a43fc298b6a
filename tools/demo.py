"""Trains, scores and segments on generated CT and dermoscopy phantoms, and draws the result."""

import json
import shlex
import time
from pathlib import Path

import PIL.Image
import PIL.ImageDraw

from edgeseg.bundle.config import read_bundle_settings
from edgeseg.bundle.paths import find_bundle
from edgeseg.cli.main import main
from edgeseg.data.cases import read_case
from edgeseg.data.layouts.detection import find_dataset
from edgeseg.data.phantoms import write_phantoms
from edgeseg.io.masks import read_mask
from edgeseg.reporting.overlays import draw_comparison

OPTIONS = {
    "evitunet_synapse": "--variant s0 --pretrained false --image-size 96 --batch-size 8 --epochs 15",
    "mambaulite_isic2018": "--image-size 64 --epochs 20",
}
PANEL_SIZE = 448


def run_command(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ edgeseg {shlex.join(words)}", flush=True)
    if main(words):
        raise SystemExit(1)


def run_demo(bundle: str, directory: Path) -> PIL.Image.Image:
    settings = read_bundle_settings(find_bundle(bundle))
    data, run, scores, masks = (directory / name for name in ("data", "run", "scores", "masks"))
    write_phantoms(data, settings.kind, settings.labels)
    case = find_dataset(data, settings.kind).splits["test"][0]
    run_command("train", bundle, "--data", data, "--output", run, *OPTIONS[bundle].split(), "--set", "val_interval=5")
    run_command("evaluate", run, "--data", data, "--output", scores)
    run_command("predict", run, case["image"], "--output", masks)

    image, truth = read_case(case, settings.kind, settings.labels)
    panel = draw_comparison(image, truth, read_mask(next(masks.glob("*_seg.*")), image, settings.labels), PANEL_SIZE)
    dice = json.loads((scores / "scores.json").read_text())["dice"]
    caption = f"{bundle} on a phantom: test Dice {dice:.2f}\ngreen is the truth, yellow the prediction"
    PIL.ImageDraw.Draw(panel).text((8, 6), caption, font_size=15, stroke_width=2, stroke_fill="black")
    return panel


if __name__ == "__main__":
    output_directory = Path("runs") / time.strftime("demo_%Y%m%d_%H%M%S")
    sheet = PIL.Image.new("RGB", (PANEL_SIZE * len(OPTIONS), PANEL_SIZE))
    for column, name in enumerate(OPTIONS):
        sheet.paste(run_demo(name, output_directory / name), (column * PANEL_SIZE, 0))
    sheet.save(output_directory / "demo.png")
    print(f"\nOpen {output_directory / 'demo.png'}")

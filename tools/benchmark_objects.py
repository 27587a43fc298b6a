"""Time a field from file to instances, against InstanSeg's network alone on the same field and threads.

pip install einops && pip install --no-deps instanseg-torch
python tools/benchmark_objects.py FIELD [--bundle BUNDLE]
"""

import argparse
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from edgeseg import Segmenter
from edgeseg.utils.timing import measure_median_seconds

FIELD_SHAPE, PIXEL_SIZE = (1000, 1000), 0.25
INSTANSEG_INPUT_SHAPE = (1, 3, 512, 512)  # the field at InstanSeg's 0.5 µm per pixel


def build_instanseg_network() -> torch.nn.Module:
    """Run only the network's own file, since the package imports dependencies that the network does not need."""
    spec = find_spec("instanseg")
    if spec is None or spec.origin is None:
        sys.exit("InstanSeg is not installed: pip install einops && pip install --no-deps instanseg-torch")
    module = runpy.run_path(str(Path(spec.origin).parent / "utils" / "models" / "InstanSeg_UNet.py"))
    return module["InstanSeg_UNet"](3, [[2, 2, 1]], layers=[256, 128, 64, 32]).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("field", type=Path, help="a 1000x1000 H&E image at 40x")
    parser.add_argument("--bundle", default="evitunet_monuseg", help="a bundle's name or directory, or an ONNX file")
    parser.add_argument("--repeats", type=int, default=9, help="the number of timed calls of each")
    options = parser.parse_args()
    segmenter = Segmenter(options.bundle, device="cpu", pixel_size=PIXEL_SIZE)
    ids = segmenter.segment_instances(options.field)
    if ids.shape != FIELD_SHAPE:
        sys.exit(f"{options.field} has the shape {ids.shape}, expected {FIELD_SHAPE}.")
    network, pixels = torch.inference_mode()(build_instanseg_network()), torch.rand(INSTANSEG_INPUT_SHAPE)
    functions = {"instanseg": lambda: network(pixels), "edgeseg": lambda: segmenter.segment_instances(options.field)}
    seconds = measure_median_seconds(functions, options.repeats, warmup=1)
    print(f"{torch.get_num_threads()} thread(s), {torch.backends.cpu.get_cpu_capability()}, {ids.max()} objects")
    print(f"InstanSeg's network, eager float32: {1000 * seconds['instanseg']:.0f} ms")
    print(f"edgeseg, file to instances: {1000 * seconds['edgeseg']:.0f} ms")
    print(f"Speed-up: {seconds['instanseg'] / seconds['edgeseg']:.2f}x")


if __name__ == "__main__":
    main()

"""Times edgeseg beside its baselines, and prints each pair as a ratio of medians from this one run.

    python tools/benchmark.py                    every row for this machine's device
    python tools/benchmark.py image step         some rows

The scan alone on a GPU is in benchmark_scan.py. Speed does not depend on the weights' values, so they are untrained.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import PIL.Image
import torch
from ignite.engine import Events
from monai.bundle import create_workflow
from monai.networks.nets import BasicUNet, SegResNet
from scipy.ndimage import zoom
from torch import nn

from edgeseg import Segmenter
from edgeseg.bundle.paths import find_bundle
from edgeseg.data.phantoms import write_phantoms
from edgeseg.engine import TrainingInferer
from edgeseg.evaluation.benchmark import measure_peak_memory, write_untrained_weights
from edgeseg.inference.batch import predict_files
from edgeseg.networks import EViTUNet, MambaULite
from edgeseg.scan.operator import use_backend
from edgeseg.utils.allocator import disable_heap_trimming
from edgeseg.utils.cpu_count import get_usable_cpu_count
from edgeseg.utils.devices import select_device
from edgeseg.utils.timing import measure_median_seconds

Workload = Callable[[], object]
SKIN, CT = find_bundle("mambaulite_isic2018"), find_bundle("evitunet_synapse")


def print_row(name: str, baseline: str, baseline_seconds: float, edgeseg_seconds: float) -> None:
    print(
        f"| {name} | {baseline} | {baseline_seconds * 1000:.1f} | {edgeseg_seconds * 1000:.1f} | "
        f"{baseline_seconds / edgeseg_seconds:.2f} |",
        flush=True,
    )


def compare_workloads(
    title: str, function: Workload, baselines: dict[str, Workload], repeats: int, warmup: int
) -> None:
    seconds = measure_median_seconds(baselines | {"edgeseg": function}, repeats, warmup)
    for name in baselines:
        print_row(title, name, seconds[name], seconds["edgeseg"])


def build_baseline_unet() -> nn.Module:
    return BasicUNet(2, 3, 1, features=(64, 128, 256, 512, 1024, 64), norm="batch", act="relu")


def wrap_with_mamba_ssm(network: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    def forward(x: torch.Tensor) -> torch.Tensor:
        with use_backend("mamba"), torch.autocast("cuda", torch.bfloat16):
            return network(x).float()

    return forward


def create_training_step(network: nn.Module, forward: Callable | None, batch: torch.Tensor) -> Workload:
    """Forward, loss, backward and AdamW. Without `forward`, as the bundles run it."""
    inferer = TrainingInferer(steps=100_000)
    optimizer = torch.optim.AdamW(network.to(batch.device).parameters(), fused=forward is None)
    if forward is None:
        network.to(memory_format=torch.channels_last)

    def run_step() -> None:
        optimizer.zero_grad()
        logits = inferer(batch, network) if forward is None else forward(batch)
        nn.functional.binary_cross_entropy_with_logits(logits, batch[:, :1].round().expand_as(logits)).backward()
        optimizer.step()

    return run_step


def benchmark_image(device: torch.device, directory: Path) -> None:
    segmenter = Segmenter(SKIN, write_untrained_weights(SKIN, directory), str(device))
    pixels = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    if device.type == "cuda":
        name, network = "Eager, mixed precision, on mamba-ssm", wrap_with_mamba_ssm(MambaULite().to(device).eval())
    else:
        name, network = "Baseline U-Net, eager", build_baseline_unet().eval()
    x = torch.rand(1, 3, 256, 256, device=device)
    baseline = torch.no_grad()(lambda: network(x))
    compare_workloads("MambaU-Lite, one 256x256 image", lambda: segmenter(pixels), {name: baseline}, 20, 4)


def measure_cpu_step(name: str) -> tuple[float, int]:
    """Seconds and peak bytes. It needs a process of its own, since edgeseg changes the allocator's settings."""
    if name == "tuned":
        disable_heap_trimming()
    network = MambaULite() if name == "edgeseg" else build_baseline_unet()
    workload = create_training_step(network, None if name == "edgeseg" else network, torch.rand(8, 3, 128, 128))
    memory = measure_peak_memory(lambda: (workload(), workload()))
    return measure_median_seconds({name: workload}, 15 if name == "edgeseg" else 5, 0)[name], memory


def benchmark_step(device: torch.device, directory: Path) -> None:
    if device.type == "cuda":
        batch, eager_network = torch.rand(8, 3, 256, 256, device=device), MambaULite()
        baseline = {
            "Eager, mixed precision, on mamba-ssm": create_training_step(
                eager_network, wrap_with_mamba_ssm(eager_network), batch
            )
        }
        compare_workloads(
            "MambaU-Lite, a step on 8x256x256", create_training_step(MambaULite(), None, batch), baseline, 20, 5
        )
        batch, eager_network = torch.rand(32, 1, 224, 224, device=device), EViTUNet()
        baseline = {"Eager float32": create_training_step(eager_network, eager_network, batch)}
        compare_workloads(
            "EViT-UNet `l`, a step at batch 32", create_training_step(EViTUNet(), None, batch), baseline, 20, 5
        )
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        (baseline_seconds, baseline_memory), (edgeseg_seconds, memory), (tuned_seconds, _) = executor.map(
            measure_cpu_step, ["baseline", "edgeseg", "tuned"]
        )
    print_row("MambaU-Lite, a step on 8x128x128", "Baseline U-Net", baseline_seconds, edgeseg_seconds)
    print_row("The same", "Baseline U-Net with edgeseg's allocator setting", tuned_seconds, edgeseg_seconds)
    megabytes = f"{baseline_memory / 1e6:.0f} | {memory / 1e6:.0f} | {baseline_memory / memory:.2f}"
    print(f"| The same, peak MB of the process | Baseline U-Net | {megabytes} |")


@torch.no_grad()
def run_slice_loop(network: nn.Module, volume: np.ndarray, device: torch.device) -> np.ndarray:
    """Segment a volume as EViT-UNet's reference implementation does."""
    mask = np.empty(volume.shape, np.uint8)
    for index in range(volume.shape[2]):
        small = zoom((volume[..., index].astype(np.float32).clip(-125, 275) + 125) / 400, 224 / 512, order=3)
        classes = network(torch.from_numpy(small)[None, None].to(device)).argmax(1)[0].cpu().numpy()
        mask[..., index] = zoom(classes, 512 / 224, order=0)
    return mask


def benchmark_ct(device: torch.device, directory: Path) -> None:
    write_phantoms(directory / "phantom", "ct", {"liver": 1}, cases=1)
    small = nib.load(next((directory / "phantom").rglob("images/*"))).get_fdata()
    volume = zoom(small, np.divide((512, 512, 150), small.shape), order=0)
    volume = np.asfortranarray((volume + np.random.default_rng(0).normal(0, 10, volume.shape)).astype(np.int16))
    affine, path = np.diag([0.8, 0.8, 3, 1]), directory / "volume.nii.gz"
    nib.save(nib.Nifti1Image(volume, affine), path)
    segmenter, eager_network = (
        Segmenter(CT, write_untrained_weights(CT, directory), str(device)),
        EViTUNet().to(device).eval(),
    )
    if device.type == "cuda":
        baselines = {"Slice loop": lambda: run_slice_loop(eager_network, volume, device)}
        compare_workloads(
            "EViT-UNet `l`, 512x512x150, array to mask", lambda: segmenter(volume, affine), baselines, 5, 3
        )
        return
    resnet = SegResNet(3, 32, 1, 105, blocks_down=(1, 2, 2, 4), blocks_up=(1, 1, 1)).eval()
    run_window = torch.no_grad()(lambda: resnet(torch.rand(1, 1, 96, 96, 96)).shape)
    run_window(), run_slice_loop(eager_network, volume[..., :4], device), segmenter(volume[..., :12], affine)
    baselines = {
        "Slice loop, from the array": lambda: run_slice_loop(eager_network, volume, device),
        "3 mm SegResNet, 8 windows": lambda: [run_window() for _ in range(8)],
    }
    compare_workloads(
        "EViT-UNet `l`, 512x512x150, file to file",
        lambda: predict_files(segmenter, [path], directory, overwrite=True),
        baselines,
        3,
        0,
    )


def benchmark_epoch(device: torch.device, directory: Path) -> None:
    """The last epoch of a run through the bundle, against as many bare steps."""
    write_phantoms(directory / "data", "picture", {"lesion": 1}, cases=1200 if device.type == "cuda" else 240)
    size = 256 if device.type == "cuda" else 128
    options = {"dataset_dir": str(directory / "data"), "run_dir": str(directory / "run"), "device": str(device)}
    options |= {"image_size": size, "epochs": 3, "train#inferer#steps": 100_000}
    workflow = create_workflow(config_file=str(SKIN / "configs" / "train.json"), logging_file=False, **options)
    trainer, epoch_end_times = workflow.trainer, []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: epoch_end_times.append(time.perf_counter()))
    trainer.run()
    run_bare_step = create_training_step(MambaULite(), None, torch.rand(8, 3, size, size, device=device))
    steps = trainer.state.epoch_length * measure_median_seconds({"": run_bare_step}, 20, 5)[""]
    print_row("MambaU-Lite, an epoch with validation", "Bare steps", steps, epoch_end_times[2] - epoch_end_times[1])


def benchmark_startup(device: torch.device, directory: Path) -> None:
    def create_process_runner(*arguments: object) -> Workload:
        return lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)

    PIL.Image.new("RGB", (1024, 768), "tan").save(directory / "skin.jpg")
    options = [
        "--weights",
        write_untrained_weights(SKIN, directory),
        "--output",
        directory,
        "--device",
        device,
        "--overwrite",
    ]
    predict = create_process_runner("-m", "edgeseg", "predict", SKIN, directory / "skin.jpg", *options)
    compare_workloads(
        "`edgeseg predict`, one image", predict, {"`import monai`": create_process_runner("-c", "import monai")}, 3, 1
    )
    compare_workloads(
        "`edgeseg --help`",
        create_process_runner("-m", "edgeseg", "--help"),
        {"Python start-up": create_process_runner("-c", "pass")},
        5,
        1,
    )


ROWS = {
    "image": benchmark_image,
    "ct": benchmark_ct,
    "start": benchmark_startup,
    "step": benchmark_step,
    "epoch": benchmark_epoch,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device = select_device(arguments.device)
    processor = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    )
    print(f"{processor}, {get_usable_cpu_count()} threads, torch {torch.__version__}\n")
    print("| Work | Baseline | Baseline, ms | edgeseg, ms | Ratio |\n|---|---|---|---|---|")
    for name in arguments.rows or ROWS:
        with tempfile.TemporaryDirectory() as scratch:
            ROWS[name](device, Path(scratch))

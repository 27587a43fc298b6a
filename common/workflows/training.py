"""The `run` step of train.json: locks the output directory, writes the run's bundle, and starts MONAI's trainer."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from monai.bundle import ConfigWorkflow

from ..bundle.config import read_config
from ..bundle.copying import build_configs_for_settings, copy_bundle
from ..bundle.paths import WEIGHTS_NAME, get_weights_path, validate_run_directory
from ..errors import InputError
from ..settings import Settings
from ..training.checkpoint import CHECKPOINT_NAME, restore_split
from ..training.datasets import TrainingSet
from ..training.losses import MaskedLoss
from ..utils.atomic import remove_temporary_files
from ..utils.devices import select_device
from ..utils.distributed import get_rank
from ..utils.package import PACKAGE
from .config_resolution import resolve_config
from .options import parse_boolean_options
from .stored_recipe import restore_stored_recipe


def run_training(workflow: ConfigWorkflow) -> None:
    """Resolve the config, write the run directory, and train.

    Args:
        workflow: the running workflow of train.json.
    """
    parser, source = workflow.parser, workflow.config_root_path.resolve().parent
    original, value = read_config(source, "train.json"), parser.get_parsed_content
    parse_boolean_options(workflow)
    restore_stored_recipe(parser, original)
    resolve_config(parser, source, original)
    output_dir, run_dir = Path(str(value("output_dir"))), value("run_dir") and Path(str(value("run_dir")))
    if run_dir and get_rank() == 0:
        validate_run_directory(run_dir, value("resume"))
    executed = {**parser.get(), "settings": original["settings"], "network": dict(parser["network"])}
    if value("resume") and (output_dir / CHECKPOINT_NAME).exists():
        parser["network#pretrained"] = False  # the checkpoint has the weights, so the hub need not be reachable
        # After the last change to `parser`, each of which discards the objects that it has built.
        restore_split(value("cases"), output_dir / CHECKPOINT_NAME, Path(str(value("ckpt_dir"))) / WEIGHTS_NAME)

    torch.manual_seed(value("seed"))
    validate_input_size(value("network_def"), value("settings"), select_device(value("device")))
    if not value("train#dataset#data"):
        raise InputError("the dataset has no training cases")
    value("network")
    with lock_output_directory(output_dir, Path(str(value("ckpt_dir")))) if get_rank() == 0 else nullcontext():
        trainer = value("train#trainer")
        for handler in value("validate#handlers"):
            if hasattr(handler, "set_trainer"):  # MONAI's EarlyStopHandler, which cannot refer to it in a config
                handler.set_trainer(trainer)
        if run_dir and get_rank() == 0 and trainer.state.epoch == 0:
            write_run_bundle(source, run_dir, executed, original, value("settings"))
        if trainer.state.epoch < trainer.state.max_epochs:
            run_trainer(trainer)


def run_trainer(trainer: Any) -> None:
    dataset = trainer.data_loader.dataset
    if isinstance(dataset, TrainingSet) and dataset.has_ignored_pixels:
        trainer.loss_function = MaskedLoss(trainer.loss_function, dataset.settings.has_objects)
    try:
        trainer.run()
    finally:
        if progress_log := getattr(trainer.state, "progress_log", None):
            progress_log.stopped.set()


@torch.no_grad()
def validate_input_size(network: torch.nn.Module, settings: Settings, device: torch.device) -> None:
    """Run one forward pass, because a network may refuse `image_size` only when it runs."""
    network.to(device).eval()(
        torch.zeros(1, settings.in_channels, settings.image_size, settings.image_size, device=device)
    )


@contextmanager
def lock_output_directory(directory: Path, ckpt_dir: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another process is training in {directory}: wait for it, or choose another directory"
        ) from None
    with lock:
        remove_temporary_files(directory)
        remove_temporary_files(ckpt_dir)
        yield


def write_run_bundle(
    source: Path, run_dir: Path, executed: dict[str, Any], original: dict[str, Any], settings: Settings
) -> None:
    """Make `run_dir` a complete bundle whose train.json repeats this run."""
    if (get_weights_path(run_dir)).exists():
        raise InputError(f"{run_dir} holds a run already: add --resume to continue it, or choose another directory")
    launch_ids = ("bundle_root", "run_dir", "ckpt_dir", "output_dir", "device", "resume", "initialize", "finalize")
    train = {key: original[key] if key in launch_ids else value for key, value in executed.items() if key != "_meta_"}
    configs = build_configs_for_settings(source, settings, {"network_def": executed["network_def"]})
    copy_bundle(source, run_dir, "edgeseg" if PACKAGE == "common" else PACKAGE, configs | {"train.json": train})

"""Keeps the best weights, and one file from which an interrupted run continues exactly."""

import json
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events

from ..bundle.config import get_network_arguments, rewrite_target_package
from ..bundle.metadata import read_weights_metadata
from ..bundle.migrations import find_format_1_split, migrate_settings_repr
from ..bundle.paths import get_metadata_path
from ..bundle.state_dict import copy_state_to_cpu, is_state_finite, load_torch_file, read_state_dict, save_torch_file
from ..bundle.weights import save_weights
from ..data.splits import get_split_names
from ..errors import InputError
from ..evaluation.cases import Cases, match_digests
from ..metadata import FORMAT_VERSION, validate_format_version
from ..settings import STORED_CONFIG_IDS, Settings
from ..utils.atomic import copy_file
from ..utils.distributed import get_rank, get_world_size

logger = logging.getLogger(__name__)

CHECKPOINT_NAME = "checkpoint.pt"
# Config ids that say where and how a run is started, and do not affect its result.
NON_RECIPE_IDS = {
    *("_meta_", "chosen", "import_code", "initialize", "finalize", "resume", "device", "num_workers"),
    *("bundle_root", "run_dir", "ckpt_dir", "output_dir", "dataset_dir", "network", "settings"),
    *STORED_CONFIG_IDS,  # compared as settings, however they were spelled
}
MAX_WRITE_TIME_FRACTION = 0.05  # An epoch's checkpoint is skipped if writing would exceed this fraction of the run.


def restore_split(cases: Cases, checkpoint_path: Path, weights: Path) -> None:
    """Make `cases` follow the split of the run that is resumed, if its dataset is unchanged.

    Call it before any case is requested. Today's duplicate and patient rules may split the dataset differently.
    """
    if cases.dataset_dir is None:
        return
    saved = load_torch_file(checkpoint_path)
    validate_format_version(saved["format"], checkpoint_path)
    if saved["format"] > 1:
        if saved["dataset_split"] == get_split_names(cases.dataset.splits):
            cases.resumed_split = saved["split"]
        return
    # Format 1 stored only a hash. Its split followed the initial weights', and is in model.json after a validation.
    initial = cases.has_weights and cases.fold is None
    candidates = [match_digests(cases.metadata, cases.dataset) if initial else None]
    with suppress(InputError):
        candidates.append(read_weights_metadata(weights).split)
    cases.resumed_split = find_format_1_split(
        cases.dataset.directory, cases.settings, cases.split_seed, cases.fold, candidates, saved["recipe"].get("data")
    )


class Checkpoint:
    """Writes `ckpt_dir/model.pt` whenever validation improves, and `output_dir/checkpoint.pt` at the end of an epoch.

    The checkpoint holds the best weights too, so a kill cannot leave two files that disagree. It holds no random
    state, since every step seeds itself. Attach it after the validation and schedule handlers.

    Args:
        objects: The objects whose state dicts are saved, by name. "network" is required.
        validator: The evaluator whose key metric selects the best weights.
        settings: The model's settings, stored with the weights.
        cases: The run's cases, whose split and fingerprints are stored with the weights.
        workflow: The running `ConfigWorkflow`. A resumed run must have the same config.
        ckpt_dir: The directory for the weights.
        output_dir: The directory for the checkpoint.
        resume: Whether to continue from the checkpoint, if there is one.
    """

    def __init__(
        self,
        objects: dict[str, Any],
        validator: Any,
        settings: Settings,
        cases: Cases,
        workflow: Any,
        ckpt_dir: str,
        output_dir: str,
        resume: bool,
    ) -> None:
        self.objects, self.validator, self.resume = objects, validator, resume
        self.weights, self.path = Path(str(ckpt_dir)) / "model.pt", Path(str(output_dir)) / CHECKPOINT_NAME
        config = rewrite_target_package(workflow.parser.get(), "")
        self.recipe = {
            key: json.dumps(value, default=str) for key, value in config.items() if key not in NON_RECIPE_IDS
        }
        self.recipe["settings"] = repr(settings)
        self.recipe["number of processes"] = str(get_world_size())
        self.has_resumed_split = cases.resumed_split is not None
        listed, self.dataset_split = {}, {}
        if cases.dataset_dir is None:
            ids = {"train": "train#dataset#data", "val": "validate#dataset#data"}
            listed = {split: workflow.parser.get_parsed_content(id, default=[]) or [] for split, id in ids.items()}
        else:
            self.recipe["data"] = cases.report.content_hash
            self.dataset_split = get_split_names(cases.dataset.splits)
        self.metadata = cases.build_metadata(get_network_arguments(config), listed)
        self.best: dict[str, Any] = {}
        self.has_written = False
        self.next_write = 0.0

    def attach(self, trainer: Engine) -> None:
        if self.resume and self.path.exists():
            self.restore(trainer)
        elif self.resume:
            logger.info("There is no checkpoint at %s yet, so training starts from scratch.", self.path)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self.save)

    def restore(self, trainer: Any) -> None:
        saved = load_torch_file(self.path)
        validate_format_version(saved["format"], self.path)
        saved["recipe"]["settings"] = migrate_settings_repr(saved["recipe"]["settings"])
        if saved["format"] == 1 and self.has_resumed_split:  # `restore_split` verified the data with the old decoder.
            saved["recipe"]["data"] = self.recipe["data"]
        if changed := [
            key for key in self.recipe | saved["recipe"] if self.recipe.get(key) != saved["recipe"].get(key)
        ]:
            raise InputError(
                f"cannot resume from {self.path}, as these have changed: {', '.join(changed)}; "
                "repeat the run's own data and options, or start a new run"
            )
        for name, item in self.objects.items():
            item.load_state_dict(saved[name])
        trainer.state.epoch, trainer.state.iteration = saved["epoch"], saved["iteration"]
        self.best, self.has_written = saved["best"], True
        if self.best:
            self.validator.state.best_metric = self.best["score"]
            self.validator.state.best_metric_epoch = self.best["epoch"]
            if get_rank() == 0 and not self.has_best_weights():
                self.keep_previous_weights()
            self.write_best()
        logger.info("Resuming after epoch %d.", saved["epoch"])

    def has_best_weights(self) -> bool:
        try:
            state = read_state_dict(self.weights)
        except InputError:
            return False
        return all(name in state and state[name].equal(value) for name, value in self.best["weights"].items())

    def save(self, trainer: Engine) -> None:
        epoch, validation = trainer.state.epoch, self.validator.state
        is_last = epoch == trainer.state.max_epochs or trainer.should_terminate
        if is_last and validation.epoch != epoch:
            self.validator.run(epoch)
        if get_rank() != 0:
            return
        state = self.objects["network"].state_dict()
        if not is_state_finite(state):
            raise InputError(f"the weights stopped being finite in epoch {epoch}: try a lower learning_rate")
        if improved := validation.best_metric_epoch == epoch:
            self.best = {"epoch": epoch, "score": float(validation.best_metric), "weights": copy_state_to_cpu(state)}
        if is_last or time.monotonic() >= self.next_write:
            self.write_checkpoint(trainer)
        if improved:
            self.write_best()
        if is_last:
            message = "The best weights, from epoch %d, score %.4f on validation and are in %s"
            logger.info(message, self.best["epoch"], self.best["score"], self.weights)

    def write_checkpoint(self, trainer: Engine) -> None:
        if not self.has_written:
            self.keep_previous_weights()
            if self.path.exists():  # an earlier run's, kept until the next one
                self.path.replace(self.path.with_suffix(".previous.pt"))
        start = time.monotonic()
        progress = {"epoch": trainer.state.epoch, "iteration": trainer.state.iteration, "best": self.best}
        states = {name: item.state_dict() for name, item in self.objects.items()}
        splits = {"split": self.metadata.split, "dataset_split": self.dataset_split}
        save_torch_file(self.path, {"format": FORMAT_VERSION, "recipe": self.recipe, **splits, **progress, **states})
        self.next_write = start + (time.monotonic() - start) / MAX_WRITE_TIME_FRACTION
        self.has_written = True

    def write_best(self) -> None:
        if get_rank() == 0:
            save_weights(self.weights, self.best["weights"], self.metadata)

    def keep_previous_weights(self) -> None:
        if self.weights.exists():
            previous = self.weights.parent / "previous"
            number = 1 + max((int(path.name) for path in previous.glob("*") if path.name.isdecimal()), default=0)
            for path in filter(Path.exists, (self.weights, get_metadata_path(self.weights))):
                copy_file(path, previous / str(number) / path.name)
            logger.info("The previous weights are kept in %s", previous / str(number))

"""The `run` step of inference.json and evaluate.json."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from monai.bundle import ConfigParser, ConfigWorkflow

from .. import __version__
from ..bundle.config import validate_network_arguments
from ..bundle.paths import get_metadata_path
from ..evaluation.evaluator import CaseEvaluator
from ..evaluation.handlers import WriteScores
from ..io.input_files import list_input_files
from ..io.paths import get_extension
from ..transforms.reading import Data
from ..utils.manifest import compute_source_hash, guard_outputs
from .options import parse_boolean_options

SCORE_FILES = ("scores.json", "cases.csv", "report.html")
# With no other components than these, an input yields nothing but its mask, so a finished input can be skipped.
STANDARD_INFERENCE_TARGETS = {
    *("Compose", "Dataset", "list_images", "ReadImaged", "SegmentInferer", "WriteMaskd", "AnswerLabeld"),
    *("LoadWeights", "Progress", "CaseEvaluator", "trained_settings"),
}
UNCHECKED_IDS = ("network_def", "initialize", "run", "finalize")


def run_evaluator(workflow: ConfigWorkflow) -> None:
    """Run the config's `evaluator`. Unless `overwrite` is true, it replaces only its own outputs of the same input.

    Args:
        workflow: The workflow that runs inference.json or evaluate.json.
    """
    parse_boolean_options(workflow)
    parser = workflow.parser
    if parser.get("pixel_size") is not None and "cases" in parser:
        parser["cases#pixel_size"] = "@pixel_size"
    parser.get_parsed_content("settings")
    weights = Path(str(parser.get_parsed_content("weights")))
    validate_network_arguments(weights, parser.get())
    overwrite = parser.get("overwrite", False)
    evaluator = parser.get_parsed_content("evaluator")
    if isinstance(evaluator, CaseEvaluator) and evaluator.mask_writers:
        evaluator.overwrite = overwrite
        evaluator.fingerprint = compute_config_fingerprint(parser, weights, workflow.config_root_path.parent)
    handlers = parser.get_parsed_content("handlers") if "handlers" in parser else []
    if scorer := next((handler for handler in handlers if isinstance(handler, WriteScores)), None):
        source_hash = compute_evaluation_hash(parser, weights, parser.get_parsed_content("dataset").data)
        with guard_outputs(scorer.output_directory, SCORE_FILES, source_hash, overwrite):
            evaluator.run()
    else:
        evaluator.run()


def compute_config_fingerprint(parser: ConfigParser, weights: Path, bundle: Path) -> str | None:
    """Hash all that the masks depend on besides the inputs. Returns None if the config has custom components."""
    config = parser.get()
    components = json.dumps([value for name, value in config.items() if name not in UNCHECKED_IDS], default=repr)
    targets = {target.rpartition(".")[2] for target in re.findall(r'"_target_": "(.*?)"', components)}
    steps = json.dumps([config.get(name) for name in ("preprocessing", "postprocessing", "handlers")], default=repr)
    if not targets <= STANDARD_INFERENCE_TARGETS or '"$' in steps:
        return None
    options = {name: value for name, value in config.items() if name not in ("dataset_dir", "output_dir", "overwrite")}
    files = [weights, get_metadata_path(weights), *bundle.glob("scripts/**/*.py")]
    return compute_source_hash(files, json.dumps(options, default=repr), __version__)


def list_prediction_files(directory: Path) -> list[Path]:
    """Return every file that may be a saved mask: another tool's have any name, and a directory for each case."""
    return [path for path in directory.glob("**/[!.]*") if path.is_file() and get_extension(path)]


def compute_evaluation_hash(parser: ConfigParser, weights: Path, cases: Iterable[Data]) -> str:
    """Hash the input of an evaluation: the weights or the saved masks, the split, and its images and labels."""
    predictions = parser.get_parsed_content("predictions") if "predictions" in parser else None
    files = [weights] if predictions is None else list_prediction_files(Path(str(predictions)))
    for case in cases:
        for path in map(Path, {case["image"], case["label"], *case.get("slices", ())}):
            if path.exists():
                files += path.glob("**/[!.]*") if path.is_dir() else list_input_files(path)
    return compute_source_hash(files, parser.get_parsed_content("split") if "split" in parser else None)

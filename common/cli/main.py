"""The `edgeseg` command: its parser and entry point. Nothing heavy is imported until a subcommand runs."""

import argparse
import logging
import sys
from contextlib import suppress
from pathlib import Path

from .. import __version__
from ..errors import print_error
from ..utils.package import PACKAGE

BUNDLE_HELP = "a bundle's name or directory, such as a training run"
WEIGHTS_HELP = "a weights file, or the name or directory of a bundle that has weights"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("edgeseg", description="Train, score and run light medical segmentation networks.")
    parser.add_argument("--version", action="version", version=f"edgeseg {__version__}")
    subparsers = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", help="`edgeseg COMMAND --help` lists its options"
    )

    def add_command(name: str, summary: str, bundle_help: str | None = BUNDLE_HELP) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if bundle_help:
            command.add_argument("bundle", metavar="BUNDLE", help=bundle_help)
        return command

    add_command("list", "List the bundles with their labels, weights and overlays.", None)
    add_predict_arguments(add_command("predict", "Write a mask for each image.", f"{BUNDLE_HELP}, or an ONNX file"))
    add_dataset_arguments(add_command("check", "Report a dataset's layout, splits, label counts and problems."))
    add_train_arguments(add_command("train", "Train a bundle's network into a new run directory."))
    add_evaluate_arguments(add_command("evaluate", "Score weights, or saved masks, against labelled images."))
    add_compare_arguments(add_command("compare", "Compare two evaluations of the same cases.", None))
    add_benchmark_arguments(add_command("benchmark", "Measure speed, memory and size on this machine."))
    add_export_arguments(add_command("export", "Write one ONNX file that runs without PyTorch."))
    add_pack_arguments(add_command("pack", "Write a self-contained zip archive for a model zoo."))
    add_command("verify", "Run the model zoo's checks.")
    add_label_arguments(add_command("label", "Start MONAI Label with these bundles, on this machine only.", None))
    add_import_arguments(add_command("import-weights", "Convert the EViT-UNet authors' Synapse checkpoint.", None))
    return parser


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="an image, a slide, or a directory of these or DICOM series",
    )
    add_output_arguments(parser, "OUT", "the directory for the masks")
    add("--weights", type=parse_text, action="append", default=[], help=f"{WEIGHTS_HELP}; repeat to average several")
    add("--series", metavar="ID", help="the UID or number of the series in a DICOM directory")
    add("--region", type=parse_region, metavar="X,Y,W,H", help="segment only this part, in full-resolution pixels")
    add("--preview", action="store_true", help="also write an image with outlines and a legend")
    add("--format", dest="output_format", choices=["dicom-seg"], help="write a DICOM Segmentation instead of NIfTI")
    add_pixel_size_argument(parser)
    add_flips_argument(parser)
    add_device_argument(parser)


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_dataset_arguments(parser)
    add("--output", type=parse_absolute_path, required=True, metavar="RUN", help="the run directory to create")
    add("--epochs", type=int, metavar="N", help="the number of epochs; default: the bundle's")
    add("--batch-size", type=int, metavar="N", help="the number of samples in a step; default: the bundle's")
    add("--variant", metavar="V", help="EViT-UNet's size: l, s2, s1 or s0")
    add("--pretrained", metavar="true|false|FILE", help="whether EViT-UNet or a teacher starts from pretrained weights")
    add("--window", metavar="LO,HI", help="the CT window in Hounsfield units")
    add("--image-size", type=int, metavar="N", help="the height and width of the network's input")
    add("--fold", choices=[*"01234", "all"], help="validate on this fold of five, or train and score all")
    add("--seed", type=int, metavar="N", help="the random seed of initialization, sampling and augmentation")
    add("--weights", type=parse_text, help=f"fine-tune from {WEIGHTS_HELP}")
    add("--resume", action="store_true", help="continue an interrupted run")
    add("--overwrite", action="store_true", help="with --fold all: replace any folds.json and scores of the folds")
    add_pixel_size_argument(parser)
    add_device_argument(parser)
    add_config_arguments(parser)


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser)
    add_output_arguments(parser, "OUT", "the directory for the scores", absolute=True)
    splits = ["test", "val", "train", "all", "official_test"]
    parser.add_argument("--split", choices=splits, help="the cases to score; default: test")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--weights", type=parse_text, help=f"{WEIGHTS_HELP}; default: BUNDLE's")
    add("--predictions", type=parse_absolute_path, metavar="DIR", help="score the masks that predict wrote there")
    add_pixel_size_argument(parser)
    add_flips_argument(parser)
    add_device_argument(parser)
    add_config_arguments(parser)


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scores_a", type=Path, metavar="SCORES_A", help="an output directory of evaluate")
    parser.add_argument("scores_b", type=Path, metavar="SCORES_B", help="the output directory to compare it with")


def add_benchmark_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights_argument(parser)
    add_device_argument(parser)


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add_output_arguments(parser, "model.onnx", "the ONNX file to write")
    add_weights_argument(parser)
    parser.add_argument("--int8", action="store_true", help="quantize, calibrating and checking on --data")
    parser.add_argument("--data", type=parse_absolute_path, metavar="DIR", help="a labelled dataset, for --int8")


def add_pack_arguments(parser: argparse.ArgumentParser) -> None:
    add_output_arguments(parser, "DIR", "the directory for the archive")
    add_weights_argument(parser)


def add_label_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundles", nargs="+", metavar="BUNDLE", help=BUNDLE_HELP)
    add("--studies", type=parse_absolute_path, required=True, metavar="DIR", help="the images to annotate")
    add("--app", type=parse_absolute_path, required=True, metavar="DIR", help="the app's directory, created if absent")
    add("--port", type=int, default=8000, help="the server's TCP port; default: 8000")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--token",
        type=parse_text,
        help="the access token in the server's URL; default: $EDGESEG_LABEL_TOKEN, or random",
    )
    add("--no-token", dest="token", action="store_const", const="", help="let every local user read the studies")


def add_import_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the authors' checkpoint")
    add_output_arguments(parser, "model.pt", "the weights file to write, with its metadata beside it as model.json")


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=parse_absolute_path, required=True, metavar="DIR", help="the dataset directory")
    parser.add_argument("--labels", metavar="A,B", help="names for ids 1, 2, ..., or with their ids: a=3,b=7")


def add_output_arguments(parser: argparse.ArgumentParser, metavar: str, summary: str, absolute: bool = False) -> None:
    add = parser.add_argument
    add("--output", type=parse_absolute_path if absolute else Path, required=True, metavar=metavar, help=summary)
    add("--overwrite", action="store_true", help="also replace files that are edited, foreign or from another input")


def add_weights_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=parse_text, help=f"{WEIGHTS_HELP}; default: BUNDLE's")


def add_flips_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--flips", action="store_true", help="average over the four flips of each 2D image")


def add_pixel_size_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pixel-size", type=float, metavar="UM", help="the images' µm per pixel; default: each file's")


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="such as cpu or cuda:1; default: a GPU if there is one")


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", dest="overlays", action="append", default=[], metavar="OVERLAY", help="a config to merge on top")
    add("--set", dest="assignments", action="append", default=[], metavar="ID=VALUE", help="override a config id")


def parse_text(text: str) -> str:
    """Refuse the empty string, which is what a shell makes of an unset variable."""
    if not text:
        raise argparse.ArgumentTypeError("the value is empty")
    return text


def parse_region(text: str) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of X,Y,W,H."""
    with suppress(ValueError):
        left, top, width, height = map(int, text.split(","))
        if min(left, top) >= 0 and min(width, height) > 0:
            return left, top, left + width, top + height
    raise argparse.ArgumentTypeError(f"expected whole pixels X,Y,W,H with W and H above 0, found {text!r}")


def parse_absolute_path(text: str) -> Path:
    """Return an absolute path, because a run's config stores it."""
    return Path(parse_text(text)).absolute()


def main(argv: list[str] | None = None) -> int:
    options = vars(build_parser().parse_args(argv))
    logging.basicConfig(format="%(message)s")
    logging.getLogger(PACKAGE).setLevel(logging.INFO)
    from .commands import COMMANDS

    try:
        COMMANDS[options.pop("command")](**options)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        print_error(error)
        return 1
    return 0

"""One function for each subcommand. Each imports what it needs when it runs, so that `--help` stays fast."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..bundle.config import find_existing_weights, read_bundle_settings, read_config
from ..bundle.paths import find_bundle, get_metadata_path, get_weights_path, resolve_weights, validate_run_directory
from ..errors import InputError
from ..utils.atomic import copy_file
from ..utils.package import BUNDLES_DIRECTORY


def validate_dataset_directory(data: Path) -> None:
    if not data.is_dir():
        raise InputError(f"--data must be a dataset directory, and there is no directory at {data}")


def resolve_weights_option(value: str | None) -> Path | None:
    """Return the weights file that `--weights` names. The path is absolute, because a run's config stores it."""
    return None if value is None else resolve_weights(value).absolute()


def has_different_version(run_directory: Path, bundle_directory: Path) -> bool:
    if not (run_directory / "configs" / "metadata.json").is_file():
        return False
    stored, current = (read_config(directory, "metadata.json") for directory in (run_directory, bundle_directory))
    return stored.get("name") == current.get("name") and stored.get("version") != current.get("version")


def run_train(
    bundle: str,
    data: Path,
    output: Path,
    fold: str | None,
    overlays: list[str],
    assignments: list[str],
    overwrite: bool,
    **options: Any,
) -> None:
    bundle_directory = find_bundle(bundle)
    validate_dataset_directory(data)
    if overwrite and fold != "all":
        raise InputError("train takes --overwrite only with --fold all, for folds.json and the folds' scores")
    validate_run_directory(output, options["resume"], "fold0" if fold == "all" else "eval")
    first_run = output / "fold0" if fold == "all" else output
    if options["resume"] and has_different_version(first_run, bundle_directory):
        # The bundle's recipe may have changed. The run's own config already includes its overlays.
        bundle_directory, overlays = first_run.resolve(), []
    options |= {"dataset_dir": data, "weights": resolve_weights_option(options["weights"])}
    options["image_pixel_size"] = options.pop("pixel_size")  # In train.json, `pixel_size` is that of the weights.
    from ..workflows.cross_validation import cross_validate
    from ..workflows.launcher import run_config

    def train_fold(fold: int | None, run_dir: Path) -> None:
        run_config(bundle_directory, "train.json", overlays, assignments, options | {"run_dir": run_dir, "fold": fold})

    def evaluate_run(run_dir: Path, split: str, output_dir: Path) -> None:
        shared = {"device": options["device"], "pixel_size": options["image_pixel_size"]}
        run_evaluate(str(run_dir), data, output_dir, [], [], overwrite, split=split, **shared)

    if fold == "all":
        cross_validate(output, train_fold, evaluate_run, overwrite)
    else:
        train_fold(None if fold is None else int(fold), output)


def run_evaluate(
    bundle: str,
    data: Path,
    output: Path,
    overlays: list[str],
    assignments: list[str],
    overwrite: bool,
    weights: str | None = None,
    flips: bool = False,
    **options: Any,
) -> None:
    bundle_directory = find_bundle(bundle)
    validate_dataset_directory(data)
    options |= {"dataset_dir": data, "output_dir": output, "weights": resolve_weights_option(weights)}
    options |= {"flips": flips or None, "overwrite": overwrite or None}
    from ..workflows.launcher import run_config

    run_config(bundle_directory, "evaluate.json", overlays, assignments, options)


def run_compare(scores_a: Path, scores_b: Path) -> None:
    from ..evaluation.comparison import compare_scores

    print(compare_scores(scores_a, scores_b))


def run_predict(
    bundle: str,
    inputs: list[Path],
    output: Path,
    weights: list[str],
    series: str | None,
    preview: bool,
    output_format: str | None,
    region: tuple[int, int, int, int] | None,
    overwrite: bool,
    **options: Any,
) -> None:
    from ..inference.batch import predict_files
    from ..inference.segmenter import Segmenter
    from ..io.regions import Region

    segmenter = Segmenter(bundle, weights=[resolve_weights(value) for value in weights] or None, **options)
    masks = predict_files(
        segmenter, inputs, output, series, preview, output_format == "dicom-seg", overwrite, region and Region(*region)
    )
    print(f"Wrote {masks[0]}" if len(masks) == 1 else f"Wrote {len(masks)} masks in {output}")


def run_list() -> None:
    from .listing import describe_bundle

    configs = sorted(BUNDLES_DIRECTORY.glob("*/configs/inference.json"))
    print("\n\n".join(describe_bundle(path.parents[1]) for path in configs))


def run_check(bundle: str, data: Path, labels: str | None) -> None:
    from ..data.checks import check_dataset
    from ..data.layouts.detection import find_dataset
    from ..data.splits import split_dataset
    from ..labels import parse_labels

    bundle_directory = find_bundle(bundle)
    settings = read_bundle_settings(bundle_directory, get_weights_path(bundle_directory))
    dataset = find_dataset(data, settings.kind)
    label_ids = parse_labels(labels or dataset.labels or settings.labels)
    report = check_dataset(dataset, split_dataset(dataset), settings.kind, label_ids)
    print(report, flush=True)
    if report.problems:
        raise InputError(f"{data} has {len(report.problems)} problem(s). The first: {report.problems[0]}")


def run_benchmark(bundle: str, weights: str | None, device: str | None) -> None:
    from ..evaluation.benchmark import benchmark_bundle

    print(benchmark_bundle(bundle, resolve_weights_option(weights), device))


def run_import_weights(file: Path, output: Path, overwrite: bool) -> None:
    from ..utils.manifest import compute_source_hash, guard_outputs, validate_outputs_are_not_inputs

    paths = [output, get_metadata_path(output)]
    validate_outputs_are_not_inputs(paths, [file])
    with (
        guard_outputs(output.parent, [path.name for path in paths], compute_source_hash([file]), overwrite),
        tempfile.TemporaryDirectory() as temporary_directory,  # `import_weights` never replaces a file
    ):
        from ..export.reference_checkpoint import import_weights

        import_weights(file, Path(temporary_directory, output.name))
        for path in paths:
            copy_file(Path(temporary_directory, path.name), path)
    print(f"Wrote {output}")


def run_export(bundle: str, weights: str | None, output: Path, int8: bool, data: Path | None, overwrite: bool) -> None:
    if int8 != (data is not None):
        raise InputError("--int8 and --data require each other: the dataset calibrates and checks the quantized file")
    from ..utils.manifest import compute_source_hash, guard_outputs

    bundle_directory, weights_path = find_bundle(bundle), resolve_weights_option(weights)
    source_hash = compute_source_hash([weights_path or get_weights_path(bundle_directory)])
    with guard_outputs(output.parent, [] if output.is_dir() else [output.name], source_hash, overwrite):
        from ..export.onnx_export import export_onnx

        export_onnx(bundle_directory, weights_path, output, data)
    print(f"Wrote {output}")


def run_pack(bundle: str, weights: str | None, output: Path, overwrite: bool) -> None:
    from ..export.archive import create_bundle_archive
    from ..utils.manifest import compute_source_hash, guard_outputs

    bundle_directory, weights_path = find_bundle(bundle), resolve_weights_option(weights)
    packed_weights = weights_path or find_existing_weights(bundle_directory)
    source_hash = compute_source_hash([packed_weights or bundle_directory / "configs" / "inference.json"])
    archive_name = f"{bundle_directory.name}_v{read_config(bundle_directory, 'metadata.json')['version']}.zip"
    with guard_outputs(output, [archive_name], source_hash, overwrite):
        print(json.dumps(create_bundle_archive(bundle_directory, weights_path, output), indent=4))


def run_verify(bundle: str) -> None:
    from ..export.verification import verify_bundle

    verify_bundle(bundle)


def run_label(bundles: list[str], studies: Path, app: Path, port: int, token: str | None) -> None:
    from ..monai_label.server import start_server

    start_server([find_bundle(bundle) for bundle in bundles], studies, app, port, token=token)


COMMANDS: dict[str, Callable[..., None]] = {
    "list": run_list,
    "predict": run_predict,
    "check": run_check,
    "train": run_train,
    "evaluate": run_evaluate,
    "compare": run_compare,
    "benchmark": run_benchmark,
    "export": run_export,
    "pack": run_pack,
    "verify": run_verify,
    "label": run_label,
    "import-weights": run_import_weights,
}

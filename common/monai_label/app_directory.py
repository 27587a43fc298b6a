"""Creates and updates the directory of a MONAI Label app: `main.py`, and a trainable copy of each bundle."""

import filecmp
import logging
import re
import tempfile
from pathlib import Path

from ..bundle.config import find_existing_weights, read_bundle_settings, read_config
from ..bundle.copying import build_configs_for_settings, parse_config_settings
from ..bundle.paths import get_metadata_path, get_weights_path
from ..errors import InputError
from ..export.bundle_copy import copy_with_weights, validate_weights
from ..utils.atomic import copy_file, write_json, write_text
from ..utils.package import PACKAGE

logger = logging.getLogger(__name__)

APP_IMPORT = f"from {PACKAGE}.monai_label.app import App"
GENERATED_HEADER = "# Written by `edgeseg label` at every start.\n"
UNEDITED_MAIN = re.compile(re.escape(GENERATED_HEADER) + r"from [\w.]+ import App  # noqa: F401\n")


def prepare_app(bundles: list[Path], app: Path) -> None:
    """Give the app a copy of each bundle to train. An existing copy keeps its weights and its edits."""
    names = [bundle.name for bundle in bundles]
    if len(set(names)) < len(names):
        raise InputError(f"the bundles {', '.join(names)} need a name each: rename a directory")
    main = app / "main.py"
    main_text = main.read_text("utf-8", "replace") if main.exists() else None
    is_edited = main_text is not None and not UNEDITED_MAIN.fullmatch(main_text)
    if main_text is not None and is_edited and APP_IMPORT not in main_text:
        raise InputError(
            f"{app} holds another app, since its main.py lacks `{APP_IMPORT}`: choose another --app, or add a packed "
            "bundle to that app"
        )
    validate_reserved_paths(bundles, app, is_new=main_text is None)
    app.mkdir(parents=True, exist_ok=True)
    app.chmod(0o700)  # the logs and the weights' metadata name the studies
    if not is_edited:
        write_text(main, f"{GENERATED_HEADER}{APP_IMPORT}  # noqa: F401\n")
    for bundle in bundles:
        install_bundle(bundle, app / "model" / bundle.name)


def validate_reserved_paths(bundles: list[Path], app: Path, is_new: bool) -> None:
    """Refuse files that the server would write to and that an earlier start did not create."""
    reserved = [app / "logs" / "app.log", app / "sessions"] if is_new else []
    for bundle in bundles:
        copy = app / "model" / bundle.name
        if copy.resolve() != bundle.resolve() and (is_new or not (copy / "configs" / "inference.json").is_file()):
            reserved.append(copy)
    for path in reserved:
        if path.is_file() or any(path.glob("*")):
            raise InputError(f"{path} exists, and `edgeseg label` did not write it: move it, or choose another --app")


def install_bundle(bundle: Path, copy: Path) -> None:
    weights = find_existing_weights(bundle)
    if not any(copy.glob("*")):
        copy.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=copy.parent, prefix=".") as temporary_directory:
            copy_with_weights(bundle, weights, Path(temporary_directory, copy.name), "edgeseg")
            Path(temporary_directory, copy.name).replace(copy)
    elif weights and not find_existing_weights(copy):
        validate_weights(copy, weights)
        get_metadata_path(get_weights_path(copy)).unlink(missing_ok=True)  # it describes deleted weights
        if get_metadata_path(weights).is_file():
            copy_file(get_metadata_path(weights), get_metadata_path(get_weights_path(copy)))
        copy_file(weights, get_weights_path(copy))
    elif weights and not any(filecmp.cmp(weights, kept, False) for kept in (copy / "models").rglob("model.pt")):
        raise InputError(
            f"the weights in {copy} do not come from {weights}: name that directory as the bundle to continue with "
            "them, or choose another --app"
        )
    (copy / "models").mkdir(exist_ok=True)
    update_bundle_configs(copy)


def update_bundle_configs(bundle: Path) -> None:
    """Set the configs, where Label reads the label names, to the settings of the weights, or else of train.json."""
    if weights := find_existing_weights(bundle):
        validate_weights(bundle, weights)
        settings = read_bundle_settings(bundle, weights)
        logger.info("%s uses %s", bundle.name, weights)
    else:
        settings = parse_config_settings(read_config(bundle, "train.json"))
        logger.info("%s has no weights yet: submit a few labels, and train", bundle.name)
    for name, config in build_configs_for_settings(bundle, settings, {}).items():
        if config != read_config(bundle, name):
            write_json(bundle / "configs" / name, config)

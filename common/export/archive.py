"""Packs a bundle as a reproducible zip that runs without edgeseg."""

import hashlib
import logging
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from ..bundle.config import find_existing_weights, read_config
from ..bundle.copying import compute_package_name
from ..utils.atomic import atomic_write
from .anonymization import list_case_names, validate_no_case_names, validate_no_local_paths
from .bundle_copy import copy_with_weights

logger = logging.getLogger(__name__)


def create_bundle_archive(bundle: Path, weights: Path | None, output: Path) -> dict[str, Any]:
    """Write `output/<name>_v<version>.zip`, and return its entry for the zoo's model_info.json."""
    release = f"{bundle.name}_v{read_config(bundle, 'metadata.json')['version']}"
    archive = output / f"{release}.zip"
    weights = weights or find_existing_weights(bundle)
    if weights is None:
        logger.warning("%s has no weights, so the zip can only be trained. A zoo requires them.", bundle.name)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory) / bundle.name
        copy_with_weights(bundle, weights, directory, compute_package_name(), anonymous=True)
        validate_no_local_paths(directory)
        if weights is not None:
            validate_no_case_names(directory, list_case_names(weights))
        write_zip(directory, archive)
    checksum = hashlib.sha1(archive.read_bytes(), usedforsecurity=False).hexdigest()
    return {release: {"checksum": checksum, "source": archive.resolve().as_uri()}}


def write_zip(directory: Path, archive: Path) -> None:
    """Entries have a fixed order, date, mode and system, so that the same files give the same bytes."""
    files = {path.relative_to(directory.parent).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    with atomic_write(archive) as temporary_path, zipfile.ZipFile(temporary_path, "w") as packed:
        for name in sorted(files):
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            packed.writestr(entry, files[name].read_bytes(), zipfile.ZIP_DEFLATED)

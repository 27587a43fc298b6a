"""This package's name and directories, in a checkout, an install or a packed bundle."""

from pathlib import Path

PACKAGE = __name__.partition(".")[0]
PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
BUNDLES_DIRECTORY = (
    PACKAGE_DIRECTORY / "bundles" if (PACKAGE_DIRECTORY / "bundles").is_dir() else PACKAGE_DIRECTORY.parent / "bundles"
)

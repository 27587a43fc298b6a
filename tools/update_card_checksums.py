"""Rewrites docs/checksums.json of every shipped bundle. Run it after changing a bundle's card, metadata or weights."""

from edgeseg.bundle.card_checksums import read_card, write_checksums
from edgeseg.bundle.config import find_existing_weights
from edgeseg.utils.package import BUNDLES_DIRECTORY

if __name__ == "__main__":
    for configs in BUNDLES_DIRECTORY.glob("*/configs"):
        write_checksums(configs.parent, read_card(configs.parent), find_existing_weights(configs.parent))

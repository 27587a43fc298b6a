"""Installs a run's weights in a bundle of this checkout, without case names, and updates the bundle's metadata.json.

python tools/ship_weights.py RUN BUNDLE [--half] [--data DIR]

Afterwards edit the model card, and run tools/update_card_checksums.py.
"""

import argparse
from pathlib import Path

from edgeseg.bundle.copying import build_configs_for_settings
from edgeseg.bundle.metadata import read_weights_metadata
from edgeseg.bundle.paths import find_bundle, get_weights_path, resolve_weights
from edgeseg.bundle.state_dict import is_state_finite, read_state_dict
from edgeseg.bundle.weights import save_weights
from edgeseg.evaluation.cases import add_fingerprints
from edgeseg.utils.atomic import write_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=resolve_weights, metavar="RUN")
    parser.add_argument("bundle", type=find_bundle, metavar="BUNDLE")
    parser.add_argument("--half", action="store_true", help="store float16, which loads as float32")
    parser.add_argument("--data", type=Path, metavar="DIR", help="for format 1 weights, the dataset to fingerprint")
    options = parser.parse_args()
    state, metadata = read_state_dict(options.weights), read_weights_metadata(options.weights)
    if options.data:
        metadata = add_fingerprints(metadata, options.data)
    if options.half:
        state = {name: value.half() if value.is_floating_point() else value for name, value in state.items()}
    if not metadata.fingerprints or not is_state_finite(state):
        parser.error("expected finite weights with fingerprints: give --data, or leave out --half")
    save_weights(get_weights_path(options.bundle), state, metadata.anonymize())
    configs = build_configs_for_settings(options.bundle, metadata.settings, {})
    write_json(options.bundle / "configs" / "metadata.json", configs["metadata.json"])


if __name__ == "__main__":
    main()

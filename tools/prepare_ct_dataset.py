"""Assembles the training set of the shipped CT weights from Synapse and from scans that cover the rest of the body.

python tools/prepare_ct_dataset.py SYNAPSE CT CT_CLEAN OUTPUT [--labeller RUN] [--validation CASE...]

The model card names the scans. Organs without a reference mask are ignored, or with `--labeller` model-labelled.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from edgeseg import Segmenter
from edgeseg.data.cases import read_case
from edgeseg.data.layouts.detection import find_dataset
from edgeseg.labels import IGNORE_NAME, SYNAPSE_LABELS
from edgeseg.utils.atomic import write_json

IGNORE_ID = 255
LIMBS = ("groin", "shoulder", "thigh_knee")  # calf is held out, as is whole_body_contrast
UNRELIABLE = ("gallbladder", "pancreas", "stomach")
# Indices in whole_body_plain. The abdomen runs from below the aortic bifurcation to above the liver's dome.
ABDOMEN_START, ABDOMEN_STOP = 68, 115
THORACIC_AORTA = (np.s_[112:152, 130:170, 115:127], np.s_[108:152, 95:170, 127:147])


def label_abdomen(image: nib.Nifti1Image, labeller: Segmenter | None) -> np.ndarray:
    """Return the labeller's mask with boundaries and UNRELIABLE organs ignored. Without one, all is ignored."""
    if labeller is None:
        return np.full(image.shape, IGNORE_ID, np.uint8)
    mask = labeller(np.asarray(image.dataobj), image.affine)
    is_unreliable = ndimage.maximum_filter(np.isin(mask, [SYNAPSE_LABELS[name] for name in UNRELIABLE]), (11, 11, 3))
    mask[is_unreliable | (ndimage.morphological_gradient(mask, (5, 5, 1)) > 0)] = IGNORE_ID
    return mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("synapse", "ct", "ct_clean", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--labeller", type=Segmenter)
    parser.add_argument("--validation", nargs="+", default=["case0009", "case0031"], metavar="CASE")
    options = parser.parse_args()
    description = {"labels": {"background": 0, **SYNAPSE_LABELS, IGNORE_NAME: IGNORE_ID}}
    cases: dict[str, list[dict[str, str]]] = {"train": [], "val": []}

    def add_case(name: str, image: Path | nib.Nifti1Image, mask: np.ndarray, split: str = "train") -> None:
        """An image that is a file stays that file, so that the weights recognise it as a training image."""
        paths = {key: options.output.absolute() / f"{key}s" / f"{name}.nii.gz" for key in ("image", "label")}
        for path in paths.values():
            path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(image, Path):
            paths["image"], image = image.absolute(), nib.load(image)
        else:
            nib.save(image, paths["image"])
        nib.save(nib.Nifti1Image(mask, image.affine), paths["label"])
        cases[split].append({key: str(path) for key, path in paths.items()})

    for case in find_dataset(options.synapse, "ct").splits["train"] + find_dataset(options.ct, "ct").cases:
        split = "val" if case["name"] in options.validation else "train"
        add_case(case["name"], Path(case["image"]), read_case(case, "ct", SYNAPSE_LABELS)[1], split)
    for name in LIMBS:
        path = options.ct_clean / "no_organs" / f"{name}.nii.gz"
        add_case(name, path, np.zeros(nib.load(path).shape, np.uint8))

    body = nib.load(options.ct_clean / "unlabelled" / "whole_body_plain.nii.gz")
    mask = np.zeros(body.shape, np.uint8)
    mask[..., ABDOMEN_START:ABDOMEN_STOP] = label_abdomen(body, options.labeller)[..., ABDOMEN_START:ABDOMEN_STOP]
    for box in THORACIC_AORTA:
        mask[box] = IGNORE_ID
    # As cases of their own, the parts without organs are mirrored and rotated like limbs.
    parts = {
        "pelvis": (0, ABDOMEN_START),
        "abdomen_plain": (ABDOMEN_START, ABDOMEN_STOP),
        "chest": (ABDOMEN_STOP, None),
    }
    for name, (start, stop) in parts.items():
        add_case(name, body.slicer[..., start:stop], mask[..., start:stop])

    path = options.ct_clean / "unlabelled" / "abdomen_contrast.nii.gz"
    add_case("abdomen_contrast", path, label_abdomen(nib.load(path), options.labeller))
    image = nib.load(options.ct_clean / "liver" / "images" / "abdomen.nii.gz")
    is_liver = np.asarray(nib.load(options.ct_clean / "liver" / "labels" / "abdomen.nii.gz").dataobj) > 0
    mask = label_abdomen(image, options.labeller)
    if options.labeller:
        mask[mask == SYNAPSE_LABELS["liver"]] = 0
    mask[is_liver] = SYNAPSE_LABELS["liver"]
    add_case("liver", image, mask)
    write_json(options.output / "dataset.json", description | {"training": cases["train"], "validation": cases["val"]})


if __name__ == "__main__":
    main()

"""A bundle's support for MONAI Label, in any app. Label runs only the transforms and the inferer."""

from typing import Any, NamedTuple

import numpy as np
from monai.data import MetaTensor
from monai.transforms import MapTransform

from ..io.images import Volume
from ..io.orientation import to_stored_grid
from ..labels import Labels


class LabelRequest(NamedTuple):
    weights: str  # a file in the bundle's models/
    device: str


def parse_label_request(data: dict[Any, Any]) -> LabelRequest | None:
    """Return None unless `data` comes from Label. A list in `model_filename` means that no file was selected."""
    if "model_filename" not in data:
        return None
    name = data["model_filename"]
    return LabelRequest(name if name and isinstance(name, str) else "model.pt", data["device"])


def fill_label_gaps(labels: Labels) -> dict[str, int]:
    """Return `labels` in the order of their ids, with a placeholder name for each unused id.

    3D Slicer gives the n-th name to the mask value n, and skips a name for which it has no segment.
    """
    names = {id: name for name, id in labels.items()}
    return {names.get(id, f"(unused id {id})"): id for id in range(1, max(names, default=0) + 1)}


class ResponseParameters(dict[str, Any]):
    """The JSON part of Label's response. Label adds `label_names` to it after the last transform has run."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, fill_label_gaps(value) if key == "label_names" else value)


class AnswerLabeld(MapTransform):
    """Converts `pred` for MONAI Label's writer, on the grid that ITK reads from the image file.

    Outside Label it does nothing. It takes no arguments.
    """

    def __init__(self) -> None:
        super().__init__("pred")

    def __call__(self, data: Any) -> dict[Any, Any]:
        if parse_label_request(data) is None:
            return data
        image = data["image"]
        header, mask = image.meta["header"], data["pred"].as_tensor().cpu().byte()
        if isinstance(header, Volume):
            affine = image.affine.cpu().numpy() * np.array([[header.unit or 1]] * 3 + [[1]])
            axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
            # ITK's NIfTI writer would straighten the axes of a tilted gantry.
            extension = ".nii.gz" if np.allclose(axes.T @ axes, np.eye(3), atol=1e-4) else ".nrrd"
            pred = MetaTensor(mask, affine)
        else:
            stored_mask = to_stored_grid(mask[0].numpy(), image.meta["filename_or_obj"])
            extension, pred = ".png", MetaTensor(stored_mask.T)
            image.meta["spatial_shape"] = pred.shape  # or Label resizes the mask to (H, W)
        extension = data.get("result_extension") or extension
        return {**data, "pred": pred, "result_extension": extension, "result": ResponseParameters()}

"""The studies directory of the MONAI Label app, and the training cases that it holds."""

import tempfile
from pathlib import Path
from typing import Any

from monailabel.datastore.local import LocalDatastore
from PIL import Image

from ..io.orientation import ORIENTATION_TAG, read_orientation
from ..io.paths import RASTER_EXTENSIONS, get_extension
from ..labels import Labels, normalize_label_name


class StudiesDatastore(LocalDatastore):
    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        """Give a PNG mask its image's EXIF orientation, because clients send it on the stored grid."""
        image_path = Path(self.get_image_uri(image_id))
        is_raster_pair = get_extension(image_path) in RASTER_EXTENSIONS and label_filename.lower().endswith(".png")
        if not is_raster_pair or (orientation := read_orientation(image_path)) == 1:
            return super().save_label(image_id, label_filename, label_tag, label_info)
        with (
            tempfile.TemporaryDirectory() as directory,
            Image.open(label_filename) as mask,
            Image.open(image_path) as image,
        ):
            exif = mask.getexif()
            if ORIENTATION_TAG not in exif and (mask.size == image.size or image.format == "TIFF"):
                exif[ORIENTATION_TAG] = orientation
                label_filename = str(Path(directory, "mask.png"))
                mask.save(label_filename, exif=exif)
            return super().save_label(image_id, label_filename, label_tag, label_info)


def build_submitted_case(datastore: Any, study: str, labels: Labels) -> dict[str, Any] | None:
    """Return the training case of a submitted study, or None if its segment list has none of `labels`.

    3D Slicer numbers a mask by its own list of segments, which it submits as `label_info`, not by the model's ids.
    """
    case = {"image": datastore.get_image_uri(study), "label": datastore.get_label_uri(study, "final")}
    segments = datastore.get_label_info(study, "final").get("label_info") or []
    names = [segment["name"] for segment in segments]
    if not names:
        return case
    if set(map(normalize_label_name, labels)).isdisjoint(map(normalize_label_name, names)):
        return None
    segment_ids = {segment["name"]: segment["idx"] for segment in segments if segment.get("idx")}
    return case | {"label_ids": segment_ids, "annotated": names}

"""Decodes a DICOM file that holds one photograph or micrograph."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
import pydicom
from pydicom import encaps, uid

from ...errors import InputError
from ..paths import FORMAT_NAMES
from ..pixel_size import convert_to_micrometres, resolve_pixel_size
from ..rasters import Raster, validate_image_size
from ..validation import wrap_read_errors

# Dermoscopy, endoscopy, microscopy, slide microscopy, ophthalmic and external-camera photography, and unspecified.
PHOTOGRAPH_MODALITIES = ("DMS", "ES", "GM", "SM", "OP", "XC", "OT", "SC", "")
IS_PYDICOM_2 = pydicom.__version__.startswith("2.")  # MONAI Label needs it.
# pydicom decodes these only with plug-ins that edgeseg does not install.
IMAGECODECS_DECODERS = {
    uid.JPEGLossless: "jpeg_decode",
    uid.JPEGLosslessSV1: "jpeg_decode",
    uid.JPEGLSLossless: "jpegls_decode",
    uid.JPEGLSNearLossless: "jpegls_decode",
}


def is_ct_file(path: Path) -> bool:
    with wrap_read_errors(path):
        return _is_ct_slice(pydicom.dcmread(path, stop_before_pixels=True, force=True))


def _is_ct_slice(header: pydicom.Dataset) -> bool:
    modality = header.get("Modality") or "OT"
    return modality == "CT" or (modality == "OT" and "ImagePositionPatient" in header)


def decode_dicom_photograph(path: Path) -> Raster:
    dataset = pydicom.dcmread(path, force=True)
    _validate_photograph(dataset)
    photometric = dataset.PhotometricInterpretation
    pixel_tools = import_module("pydicom.pixel_data_handlers" if IS_PYDICOM_2 else "pydicom.pixels")
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    if syntax in IMAGECODECS_DECODERS:
        samples = _decode_with_imagecodecs(dataset, IMAGECODECS_DECODERS[syntax])
    else:
        samples = dataset.pixel_array
    if photometric.startswith("YBR_FULL") and (IS_PYDICOM_2 or syntax in IMAGECODECS_DECODERS):
        samples = pixel_tools.convert_color_space(samples, photometric, "RGB")
    bit_depth = dataset.BitsStored
    if photometric == "PALETTE COLOR":
        samples, bit_depth = pixel_tools.apply_color_lut(samples, dataset)[..., :3], None
    optical_path = (dataset.get("OpticalPathSequence") or [dataset])[0]
    return Raster(
        samples,
        bit_depth=bit_depth,
        icc_profile=dataset.get("ICCProfile") or optical_path.get("ICCProfile"),
        min_is_white=photometric == "MONOCHROME1",
        pixel_size=_read_pixel_size(dataset),
    )


def _read_pixel_size(dataset: pydicom.Dataset) -> float | None:
    groups = (dataset.get("SharedFunctionalGroupsSequence") or [dataset])[0]
    measures = (groups.get("PixelMeasuresSequence") or [dataset])[0]
    with suppress(KeyError, TypeError, ValueError):  # It is absent, empty, or not two numbers.
        height, width = measures["PixelSpacing"].value
        return resolve_pixel_size(convert_to_micrometres(width, "mm"), convert_to_micrometres(height, "mm"))
    return None


def _validate_photograph(dataset: pydicom.Dataset) -> None:
    if _is_ct_slice(dataset):
        raise InputError(f"it is a CT slice, and this bundle takes {FORMAT_NAMES['picture']}. Use a CT bundle.")
    if "PixelData" not in dataset:
        raise InputError("it has no PixelData: it is a DICOM report or a truncated file, expected a photograph.")
    modality = dataset.get("Modality") or ""
    if dataset.PhotometricInterpretation.startswith("MONOCHROME") and modality not in PHOTOGRAPH_MODALITIES:
        raise InputError(f"its Modality is {modality}, expected a photograph or micrograph (such as XC, DMS or GM).")
    if (frame_count := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise InputError(
            f"its NumberOfFrames is {frame_count}, expected 1. Export a frame or a region of the slide as PNG or TIFF."
        )
    validate_image_size(dataset.Columns, dataset.Rows)


def _decode_with_imagecodecs(dataset: pydicom.Dataset, decoder_name: str) -> np.ndarray:
    import imagecodecs

    if IS_PYDICOM_2:
        frame = next(encaps.generate_pixel_data_frame(dataset.PixelData, 1))
    else:
        frame = next(encaps.generate_frames(dataset.PixelData, number_of_frames=1))
    return getattr(imagecodecs, decoder_name)(frame)

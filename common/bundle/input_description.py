"""Describes what `inference/` does before and after the network, for users who call the network themselves."""

from typing import Any

from ..settings import Settings

RESIZE = "with antialiased bilinear interpolation (Pillow's `BILINEAR`)"


def describe_input(settings: Settings) -> dict[str, Any]:
    """Return the network's input as the entry `network_data_format.inputs.image` of metadata.json."""
    details: dict[str, Any]
    if settings.kind == "ct":
        channels = [f"axial slice at {offset:+g} mm towards the head" for offset in settings.slice_offsets]
        details = {"orientation": "LPS", "window": list(settings.window or ())}
        details |= {"field_of_view": settings.field_of_view, "slice_offsets": list(settings.slice_offsets)}
    else:
        channels, details = ["red", "green", "blue"], {"orientation": "row, column", "tile_size": settings.tile}
    return {
        "type": "image",
        "format": "magnitude",
        "modality": "CT" if settings.kind == "ct" else "RGB",
        "num_channels": settings.in_channels,
        "value_range": [0, 1],
        "is_patch_data": settings.tile is not None,
        "channel_def": {str(index): name for index, name in enumerate(channels)},
        "spatial_shape": [settings.image_size] * 2,
        "dtype": "float32",
        **details,
        "preprocessing": describe_input_steps(settings),
    }


def describe_input_steps(settings: Settings) -> list[str]:
    """Return the steps from an image file to the network's input, in order."""
    size = settings.image_size
    steps = describe_volume_steps(settings) if settings.kind == "ct" else describe_image_steps(settings)
    steps.append(f"Call the network in eval mode on float32 (batch, {settings.in_channels}, {size}, {size}).")
    if names := [step["_target_"].rpartition(".")[2] for step in settings.input_transforms]:
        steps.append(f"The loaded network applies {', '.join(names)} itself: see `input_transforms` in model.json.")
    return steps


def describe_image_steps(settings: Settings) -> list[str]:
    steps = [
        "Decode to 8-bit sRGB as a viewer displays it, after any EXIF rotation. The axes are (channel, row, column), "
        "whereas MONAI's `PILReader` gives (channel, column, row) by default."
    ]
    if settings.pixel_size is not None:
        steps.append(f"The following sizes are for {settings.pixel_size:g} µm per pixel. Scale them for another.")
    if settings.has_objects and settings.scale is not None:
        size = settings.image_size
        steps.append(
            f"Resize the image by a factor of {settings.scale:g} {RESIZE}. Mirror-pad the bottom and right to at least "
            f"{size} pixels. Cut tiles of {size} x {size} pixels: along each axis, the fewest evenly spaced ones that "
            "overlap by 25% or more."
        )
        return [*steps, "Divide by 255."]
    if settings.tile is not None:
        steps.append(
            f"Mirror-pad the bottom and right to at least {settings.tile} pixels. Cut tiles of {settings.tile} x "
            f"{settings.tile} pixels: along each axis, the fewest evenly spaced ones that overlap by 25% or more."
        )
    subject = "the whole image" if settings.tile is None else "each tile"
    return [*steps, f"Resize {subject} to {settings.image_size} x {settings.image_size} {RESIZE}.", "Divide by 255."]


def describe_volume_steps(settings: Settings) -> list[str]:
    assert settings.window is not None
    low, high = settings.window
    steps = [
        'Read Hounsfield units, and orient the volume to LPS, not RAS: `Orientation(axcodes="LPS")`. An input is '
        "`volume[:, :, k]`: its first axis runs to the patient's left, and its second to posterior.",
        f"Clip to the window [{low:g}, {high:g}] HU, and scale that range linearly to [0, 1].",
    ]
    if settings.field_of_view is None:
        steps.append("Pad each slice evenly with air (-1024 HU before windowing) until it is square in millimetres.")
    else:
        steps.append(
            f"Crop a square of {settings.field_of_view:g} mm from each slice, padded with 0. Its centre, the same for "
            "all slices, is the centroid of the body: the voxels above -120 HU, sampled every max(1, floor(4 mm / "
            "spacing)) pixels in the plane and eroded by 3 x 3 samples. In a slice where those samples, with a margin "
            "of 1.5 samples, exceed the square, enlarge it in steps of 5% of that width until they fit."
        )
    if len(settings.slice_offsets) > 1:
        offsets = ", ".join(f"{offset:g}" for offset in settings.slice_offsets)
        steps.append(
            f"The channels are that square at {offsets} mm from the slice towards the head, interpolated linearly "
            "between slices and clamped to the first and last."
        )
    return [*steps, f"Resize the square to {settings.image_size} x {settings.image_size} {RESIZE}."]


def describe_output_steps(settings: Settings) -> list[str]:
    """Return the steps from the network's logits to the mask, in order."""
    if settings.has_objects:
        return [
            "Add up the tiles' logits under a triangular window, normalized to a sum of 1.",
            "Channel 0 is the logit of the label. The sigmoid of channel 1 is the distance to the object's boundary.",
            "Resize channel 0 back to the image, bilinearly. The class is 1 where it is positive, and 0 elsewhere.",
            "The bundle's commands also separate the objects by a watershed of channel 1, discard small objects and "
            "fill holes.",
            f"The mask ids of the classes are {', '.join(map(str, settings.ids))}.",
        ]
    if settings.kind == "ct":
        steps = ["Resize the logits back to the square, bilinearly, and put it back in its slice."]
    elif settings.tile is None:
        steps = ["Resize the logits back to the image, bilinearly."]
    else:
        steps = ["Resize the logits back to each tile, bilinearly, and add up the tiles under a triangular window."]
    if settings.out_channels == 1:
        steps.append("The class is 1 where the logit is positive, and 0 elsewhere.")
    else:
        steps.append("The class is the channel with the largest logit.")
    if settings.component_rules:
        steps.append("The bundle's commands then remove connected components by `component_rules` in model.json.")
    return [*steps, f"The mask ids of the classes are {', '.join(map(str, settings.ids))}."]

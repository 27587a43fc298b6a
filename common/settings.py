"""The settings that weights must be run with, as plain values that `json` alone can read."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

from .errors import InputError
from .labels import parse_labels

CT_SETTING_IDS = ("field_of_view", "slice_offsets", "component_rules")
HISTOLOGY_SETTING_IDS = ("pixel_size", "instance_radius", "object_diameter")
# The settings that are also top-level ids of train.json.
STORED_CONFIG_IDS = (
    "labels",
    "variant",
    "image_size",
    "window",
    "scale",
    "input_transforms",
    *CT_SETTING_IDS,
    *HISTOLOGY_SETTING_IDS,
)
# The range of an image's pixel size, relative to the weights'. Beyond it, the unit is wrong or nothing is resolved.
MIN_PIXEL_SIZE_RATIO, MAX_PIXEL_SIZE_RATIO = 1 / 20, 10


@dataclass
class ComponentRule:
    """Which connected components of a label are kept.

    Args:
        min_fraction: the minimum volume, as a fraction of the label's largest component.
        min_volume: the minimum volume of the largest in ml, unless the first or last slice truncates it.
        max_gap: the maximum distance in mm, along the body's axis, from the largest component of any label.
    """

    min_fraction: float = 0
    min_volume: float = 0
    max_gap: float | None = None

    def __post_init__(self) -> None:
        validate_range("min_fraction", self.min_fraction, 0, 1)
        validate_range("min_volume", self.min_volume, 0, math.inf)
        validate_range("max_gap", self.max_gap or 0, 0, math.inf)


@dataclass
class Settings:
    """A default is the behaviour of weights that were stored before the field existed.

    Args:
        kind: "ct" for volumes, "picture" for 2D RGB images.
        network: the name of the network's class.
        labels: name to mask id, in the order of the network's channels, without background.
        image_size: the height and width of the network's input.
        variant: EViT-UNet's size.
        window: the Hounsfield units that become 0 and 1.
        scale: network pixels per image pixel, for tiled inference. None resizes the whole image.
        input_transforms: configs of MONAI intensity transforms of the network's input.
        field_of_view: the width in mm of the square around the body that the network sees. None resizes whole slices.
        slice_offsets: each input channel's distance from the segmented slice, in mm towards the head.
        component_rules: label name to the arguments of its `ComponentRule`, for post-processing.
        pixel_size: the µm per image pixel at which `scale` applies. Images of another pixel size are resampled.
        instance_radius: adds an output channel that separates touching objects: the distance to the object's boundary,
            which saturates at this many network pixels.
        object_diameter: the size of small objects in network pixels: a low percentile, over the training images,
            of their median diameter. It gives the minimum object size, and tests an assumed `pixel_size`.
    """

    kind: Literal["ct", "picture"]
    network: str
    labels: dict[str, int]
    image_size: int
    variant: str | None = None
    window: tuple[float, float] | None = None
    scale: float | None = None
    input_transforms: list[dict[str, Any]] = field(default_factory=list)
    field_of_view: float | None = None
    slice_offsets: list[float] = field(default_factory=lambda: [0])
    component_rules: dict[str, dict[str, Any]] = field(default_factory=dict)
    pixel_size: float | None = None
    instance_radius: float | None = None
    object_diameter: float | None = None

    def __post_init__(self) -> None:
        self.network = self.network.rpartition(".")[2]
        self.labels = parse_labels(self.labels)
        if type(self.image_size) is not int or self.image_size < 1:
            raise InputError(f"image_size must be a positive whole number, not {self.image_size!r}")
        if self.kind == "ct":
            self.window = parse_window(self.window)
        if self.scale is not None:
            validate_range("scale", self.scale, 0.01, 16)
        if self.field_of_view is not None:
            validate_range("field_of_view", self.field_of_view, 10, 2000)
        if not isinstance(self.slice_offsets, list | tuple) or 0 not in self.slice_offsets:
            raise InputError(
                f"slice_offsets must be a list of distances in mm that includes 0, not {self.slice_offsets!r}"
            )
        self.slice_offsets = list(self.slice_offsets)
        for offset in self.slice_offsets:
            validate_range("each of slice_offsets", offset, -100, 100)
        if self.field_of_view is None and len(self.slice_offsets) > 1:
            raise InputError(f"slice_offsets {self.slice_offsets} needs a field_of_view in mm, not null")
        for name, rule in self.component_rules.items():
            if self.kind != "ct" or name not in self.labels or not rule.keys() <= vars(ComponentRule()).keys():
                raise InputError(
                    f"component_rules must map CT labels ({', '.join(self.labels)}) to any of "
                    f"{', '.join(vars(ComponentRule()))}, not {name} to {rule}"
                )
            ComponentRule(**rule)
        for name in HISTOLOGY_SETTING_IDS:
            if getattr(self, name) is not None:
                validate_range(name, getattr(self, name), 0.001, 10000)
        # A config may change `scale` or `labels` alone. Training refuses a value that the user chose and is lost here.
        if self.scale is None:
            self.pixel_size = None
        if self.kind != "picture" or len(self.labels) > 1:
            self.instance_radius = self.object_diameter = None

    @property
    def in_channels(self) -> int:
        return len(self.slice_offsets) if self.kind == "ct" else 3

    @property
    def has_objects(self) -> bool:
        return self.instance_radius is not None

    @property
    def out_channels(self) -> int:
        """The class channels, and then any distance channel."""
        return self.class_channels + self.has_objects

    @property
    def class_channels(self) -> int:
        """One label takes one sigmoid channel; several take a softmax with the background."""
        return 1 if len(self.labels) == 1 else len(self.labels) + 1

    @property
    def ids(self) -> list[int]:
        """The mask id of each class, background first."""
        return [0, *self.labels.values()]

    @property
    def tile(self) -> int | None:
        """The height and width of a tile in image pixels."""
        return None if self.scale is None else round(self.image_size / self.scale)

    def compute_scale(self, pixel_size: float | None) -> float | None:
        """Return the network pixels per pixel of an image with `pixel_size`. None assumes the weights' own."""
        if self.scale is None or self.pixel_size is None or pixel_size is None:
            return self.scale
        minimum, maximum = self.pixel_size * MIN_PIXEL_SIZE_RATIO, self.pixel_size * MAX_PIXEL_SIZE_RATIO
        if not minimum <= pixel_size <= maximum:
            raise InputError(
                f"the pixel size is {pixel_size:g} µm, expected {minimum:g} to {maximum:g} µm for weights trained at "
                f"{self.pixel_size:g} µm. Give the µm per pixel with --pixel-size, or use a higher-resolution image."
            )
        return self.scale * (pixel_size / self.pixel_size)

    def compute_sample_shape(self, shape: tuple[int, ...], pixel_size: float | None) -> tuple[int, int]:
        """Return the height and width, on the network's grid, of a 2D image of `shape` and `pixel_size`."""
        if (scale := self.compute_scale(pixel_size)) is None:
            return self.image_size, self.image_size
        return max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)

    def validate_pixel_size(self, pixel_size: Any) -> None:
        """Refuse a `pixel_size` option that is invalid, or that these weights would ignore. None is no option."""
        if pixel_size is None:
            return
        if isinstance(pixel_size, bool) or not isinstance(pixel_size, Real) or not 0 < float(pixel_size) < math.inf:
            raise InputError(f"pixel_size must be a positive number of µm per pixel, not {pixel_size!r}")
        if self.pixel_size is None and not self.has_objects:
            raise InputError(
                f"pixel_size {pixel_size} does not apply, because the weights record no pixel size to resample to"
            )
        self.compute_scale(float(pixel_size))


def validate_range(name: str, value: Any, minimum: float, maximum: float) -> None:
    if not (isinstance(value, int | float) and minimum <= value <= maximum):
        raise InputError(f"{name} must be a number from {minimum} to {maximum}, not {value!r}")


def parse_window(window: Any) -> tuple[float, float]:
    try:
        low, high = map(float, window.split(",") if isinstance(window, str) else window)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"window {window!r}: give the low and the high end in Hounsfield units, as in -125,275")
    return low, high

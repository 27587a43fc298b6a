"""The inferer for prediction. Speed lives here, so that `network_def` stays a plain module."""

import threading
from functools import partial
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from torch import nn

from ..bundle.config import read_bundle_settings, read_config, resolve_static_value
from ..bundle.paths import get_metadata_path
from ..errors import InputError
from ..inference.batch import prefix_input_errors
from ..inference.loading import create_runner, load_runner
from ..inference.runners.base import Runner
from ..inference.runners.ensemble import combine_runners
from ..inference.scale_check import ScaleCheck
from ..inference.segmentation import compute_segmentation
from ..labels import parse_labels
from ..settings import Settings
from ..transforms.monai_label import LabelRequest
from ..transforms.reading import to_image
from ..utils.devices import select_device

INFERENCE_LOCK = threading.Lock()  # a batch request comes on several threads, and one call already uses every core


class SegmentInferer(Inferer):
    """Maps an image from `ReadImaged`, with a batch axis, to uint8 label ids (B, 1, ...) on the same grid.

    If the weights separate objects, the result's `meta["instances"]` holds their ids.

    In MONAI Label it loads the file that the request names, with that file's settings. Label's own network stays
    random where keys are wrong or the file is missing, and keeps the settings that the server started with.

    Args:
        settings: the model's settings.
        device: such as "cpu" or "cuda:1".
        flips: whether to average over the four flips of a 2D image.
        bundle_root: the bundle whose `models` directory holds the files that MONAI Label requests.
        check_scale: whether to refuse an image whose objects contradict an assumed pixel size.
    """

    def __init__(
        self, settings: Settings, device: str, flips: bool = False, bundle_root: str = ".", check_scale: bool = False
    ) -> None:
        self.settings, self.device, self.flips = settings, select_device(device), flips
        self.bundle = Path(str(bundle_root))
        self.check_scale, self._scale_check = check_scale, ScaleCheck()
        self._cached: tuple[object, Runner, Settings] | None = None

    def clear_cache(self) -> None:
        """Drop the cached runner. A fused optimizer changes weights without changing their version counters."""
        self._cached = None

    def __call__(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> MetaTensor:
        [image] = inputs
        request = image.meta.get("request")
        with INFERENCE_LOCK:
            version = self.get_weights_version(network, request)
            if self._cached is None or self._cached[0] != version:
                runner, settings = (
                    self.load_request(request)
                    if request
                    else (create_runner(network, self.settings, self.device), self.settings)
                )
                self._cached = version, combine_runners([runner], settings, self.flips), settings
            decoded, (_, runner, settings) = to_image(image), self._cached
            with prefix_input_errors(image.meta.get("filename_or_obj", "image")):
                segment = partial(compute_segmentation, runner=runner, settings=settings)
                mask, instances = segment(decoded)
                self._scale_check.validate(decoded, instances if self.check_scale else None, settings, segment)
        meta = {} if request or instances is None else {"instances": instances}
        return MetaTensor(torch.from_numpy(mask)[None, None], image.affine, meta)

    def get_weights_version(self, network: nn.Module, request: LabelRequest | None) -> object:
        """Return a value that changes whenever the weights in use do."""
        if request is None:
            return network, [
                (value.data_ptr(), value._version) for value in (*network.parameters(), *network.buffers())
            ]
        path = self.bundle / "models" / request.weights
        files = [file.stat() for file in (path, get_metadata_path(path)) if file.exists()]
        return request, [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files]

    def load_request(self, request: LabelRequest) -> tuple[Runner, Settings]:
        path = self.bundle / "models" / request.weights
        if not path.is_file():
            raise InputError(f"no weights file at {path}: submit a few labels and train first")
        settings = read_bundle_settings(self.bundle, path)
        names = read_config(self.bundle, "metadata.json")["network_data_format"]["outputs"]["pred"]["channel_def"]
        displayed = parse_labels(resolve_static_value(names, {}))
        if settings.labels != displayed:
            raise InputError(
                f"the weights {path} have the labels {settings.labels}, but MONAI Label shows {displayed}: "
                "start `edgeseg label` again, or use the bundle that `edgeseg pack --weights` makes of them"
            )
        return load_runner(self.bundle, path, settings, request.device), settings

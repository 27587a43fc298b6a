"""The MONAI transform that writes a predicted mask, and the list of inputs that names the masks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from monai.transforms import SaveImaged

from ..data.layouts.detection import require_dataset_directory
from ..errors import InputError
from ..inference.outputs import PredictionWriter
from ..io.paths import list_inputs
from ..settings import Settings
from ..utils.manifest import Source
from .reading import Data, get_predicted_instances, to_image


class WriteMaskd(SaveImaged):
    """Writes `pred` to the file that `output` names, on the grid of `image`.

    It replaces only an unedited file that edgeseg wrote from the same input, unless the config's `overwrite` is true.

    Args:
        settings: The model's settings.
        output_dir: The output directory.
    """

    def __init__(self, settings: Settings, output_dir: str) -> None:
        super().__init__("pred")
        self.settings, self.output_dir = settings, Path(str(output_dir))
        self._writer: PredictionWriter | None = None
        self._sources: dict[str, Source] = {}

    @contextmanager
    def open_batch(
        self, cases: Sequence[Data], fingerprint: str | None, series: str | None, overwrite: bool
    ) -> Iterator[set[str]]:
        """Raise if a mask of `cases` may not be replaced, and else yield the names of the masks that are up to date."""
        mask_names = {Path(case["image"]): case["output"] for case in cases}
        self._writer = PredictionWriter(
            self.output_dir, self.settings, fingerprint, series, overwrite=overwrite, create_table=False
        )
        try:
            yield {*mask_names.values()} - {*self._writer.start(mask_names).values()}
        finally:
            self._writer.save_tables()
            self._writer = None

    def identify_input(self, case: Data) -> None:
        """Hash the input of a case in the open batch, before it is read."""
        assert self._writer is not None
        self._sources[case["output"]] = self._writer.identify_input(Path(case["image"]))

    def __call__(self, data: Data) -> Data:
        name = data["output"]
        if self._writer is None:  # outside CaseEvaluator
            case = {"image": data["image"].meta["filename_or_obj"], "output": name}
            with self.open_batch([case], fingerprint=None, series=None, overwrite=False):
                self.identify_input(case)
                return self(data)
        image, mask = to_image(data["image"]), np.asarray(data["pred"].cpu())[0].astype(np.uint8, copy=False)
        if mask.shape != image.shape:
            raise InputError(f"the mask {name} has shape {mask.shape}, expected {image.shape}: check postprocessing")
        self._writer.write(self._sources.pop(name), name, image, mask, get_predicted_instances(data["pred"]))
        return data


def list_images(dataset_dir: str | None, output_dir: str, settings: Settings) -> list[dict[str, str]]:
    """List the inputs of inference.json, each as its `image` path and the `output` name of its mask.

    Args:
        dataset_dir: The directory of images. If it is None, as in MONAI's property check, the list is empty.
        output_dir: Unused, since `WriteMaskd` checks the outputs. Stored configs pass it.
        settings: The model's settings.
    """
    if dataset_dir is None:
        return []
    mask_names = list_inputs([require_dataset_directory(dataset_dir)], settings.kind)
    return [{"image": str(path), "output": name} for path, name in mask_names.items()]

"""The app that `edgeseg label` serves: MONAI Label's own bundle tasks, with no model zoo and no need for weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from fastapi import HTTPException
from monailabel.app import app as server
from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.activelearning.first import First
from monailabel.tasks.activelearning.random import Random
from monailabel.tasks.infer.bundle import BundleConstants, BundleInferTask
from monailabel.tasks.train.bundle import BundleTrainTask

from ..bundle.config import escape_config_value, read_bundle_settings, read_config, resolve_static_value
from ..bundle.paths import get_weights_path
from ..errors import InputError, find_root_cause
from ..io.paths import RASTER_EXTENSIONS, get_extension
from ..transforms.monai_label import fill_label_gaps
from .datastore import StudiesDatastore, build_submitted_case

# Label's only middleware lets any web page that the user opens read the studies. Slicer and OHIF do not need it.
server.user_middleware.clear()


def is_compatible_image(bundle: str, image: str) -> bool:
    """One studies directory may hold both CT volumes and 2D images."""
    return (get_extension(Path(image)) in RASTER_EXTENSIONS) == (read_bundle_settings(Path(bundle)).kind == "picture")


def read_output_labels(bundle: str) -> dict[str, int]:
    """Return the labels of the bundle's weights, or of its next training if it has none."""
    output = read_config(Path(bundle), "metadata.json")["network_data_format"]["outputs"]["pred"]
    return {resolve_static_value(name, {}): int(id) for id, name in output["channel_def"].items() if id != "0"}


@contextmanager
def convert_input_errors() -> Iterator[None]:
    """Send the cause to the viewer, instead of a bare "Internal Server Error"."""
    try:
        yield
    except Exception as error:
        if isinstance(cause := find_root_cause(error), InputError):
            raise HTTPException(400, str(cause)) from error
        raise


class OptionalWeightsConstants(BundleConstants):
    """Label drops a bundle unless its weights or its TorchScript exist. This names `models/` as the latter."""

    def model_torchscript(self) -> str:
        return "."


class SegmentationTask(BundleInferTask):
    def __init__(self, bundle: str, conf: dict[str, str]) -> None:
        super().__init__(bundle, conf, OptionalWeightsConstants(), type="segmentation")
        self.path = [str(get_weights_path(Path(bundle)))]
        self.named_labels = {name.lower(): id for name, id in read_output_labels(bundle).items()}
        self.labels = fill_label_gaps(self.named_labels)

    def config(self) -> dict[str, Any]:
        return super().config() | {"model_filename": list_weights_files(self.bundle_path)}

    def _get_network(self, device: str, data: Any) -> torch.nn.Module:
        """The bundle's inferer loads the weights itself, strictly."""
        return torch.nn.Identity()


class TrainingTask(BundleTrainTask):
    def config(self) -> dict[str, Any]:
        return super().config() | {"model_filename": list_weights_files(self.bundle_path)}

    def __call__(self, request: dict[str, Any], datastore: Any) -> Any:
        self.bundle_config = self._load_bundle_config(self.bundle_path, self.bundle_config_path)  # Label edits it
        # A viewer sends the fields that were left empty too.
        return super().__call__({key: value for key, value in request.items() if value not in ("", [])}, datastore)

    def _fetch_datalist(self, request: dict[str, Any], datastore: Any) -> list[Any]:
        studies = [
            id
            for id in datastore.get_labeled_images()
            if is_compatible_image(self.bundle_path, datastore.get_image_uri(id))
        ]
        labels = read_output_labels(self.bundle_path)
        cases = [case for id in sorted(studies) if (case := build_submitted_case(datastore, id, labels))]
        if not cases:
            raise InputError(f"no study has a label with a segment named {' or '.join(labels)}: submit one first")
        return [escape_config_value(case) for case in cases]

    def _load_checkpoint(self, weights: str, pretrained: bool, handlers: list[Any]) -> None:
        if pretrained:
            if Path(weights).name != "model.pt" and not Path(weights).is_file():
                raise InputError(f"no weights file at {weights}")
            super()._load_checkpoint(weights, pretrained, handlers)

    def _update_overrides(self, overrides: dict[str, Any]) -> None:
        if self.bundle_config["pretrained"] is True:  # ImageNet's weights would come from another host
            overrides["pretrained"] = False


def list_weights_files(bundle: str) -> list[str]:
    """Return the names of the weights files. The first is a viewer's default."""
    return ["model.pt", *sorted({path.name for path in Path(bundle).glob("models/[!.]*.pt")} - {"model.pt"})]


class App(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self.bundles = {name: str(Path(app_dir) / "model" / name) for name in conf["models"].split("/")}
        super().__init__(app_dir, studies, conf, name="edgeseg", description="Light medical segmentation networks")
        # 3D Slicer creates a segment for each of these, so the placeholders of unused ids are left out.
        named_labels = [task.named_labels for task in self._infers.values()]
        self.labels = list(dict.fromkeys(name for labels in named_labels for name in sorted(labels, key=labels.get)))

    def init_datastore(self) -> StudiesDatastore:
        return StudiesDatastore(
            self.studies,
            extensions=settings.MONAI_LABEL_DATASTORE_FILE_EXT,
            auto_reload=settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD,
            read_only=settings.MONAI_LABEL_DATASTORE_READ_ONLY,
        )

    def init_infers(self) -> dict[str, SegmentationTask]:
        return {name: SegmentationTask(bundle, self.conf) for name, bundle in self.bundles.items()}

    def init_trainers(self) -> dict[str, TrainingTask]:
        return {name: TrainingTask(bundle, self.conf) for name, bundle in self.bundles.items()}

    def init_strategies(self) -> dict[str, Any]:
        return {"random": Random(), "first": First()}

    def infer(self, request: dict[str, Any], datastore: Any = None) -> Any:
        with convert_input_errors():
            return super().infer(request, datastore)

    def train(self, request: dict[str, Any]) -> Any:
        with convert_input_errors():
            return super().train(request)

    def batch_infer(self, request: dict[str, Any], datastore: Any = None) -> Any:
        datastore, bundle = datastore or self.datastore(), self.bundles[request["model"]]
        studies = self._batch_infer.get_images(request, datastore)
        images = [id for id in studies if is_compatible_image(bundle, datastore.get_image_uri(id))]
        # Label distributes the work among the GPUs even where there are none.
        multi_gpu = request.get("multi_gpu", True) and torch.cuda.is_available()
        return super().batch_infer(request | {"images": images, "multi_gpu": multi_gpu}, datastore)

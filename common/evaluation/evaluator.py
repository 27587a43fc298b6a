"""MONAI's evaluator, over whole images of any size."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from monai.data import Dataset
from monai.engines import IterationEvents, SupervisedEvaluator
from monai.transforms import Compose

from ..errors import InputError
from ..inference.batch import collect_failure, prefetch_items, raise_failures
from ..transforms.reading import Data, ReadImaged
from ..transforms.validation import validate_transform_order
from ..transforms.writing import WriteMaskd
from .inferer import SegmentInferer


class CaseEvaluator(SupervisedEvaluator):
    """Evaluates one case at a time, uncollated so that a volume is never copied, and prefetches the next.

    Handlers see the usual decollated lists. Cases that are invalid or exhaust the memory are skipped, and raised
    together at the end.

    Args:
        dataset: The cases, with the transforms that read them.
        postprocessing: The transforms of each prediction. `WriteMaskd` runs last, wherever it is listed.
        options: The other arguments of `SupervisedEvaluator`, such as `network`, `inferer` and `val_handlers`.
    """

    def __init__(self, dataset: Dataset, postprocessing: Compose | None = None, **options: Any) -> None:
        validate_transform_order(dataset.transform)
        self.mask_writers: list[WriteMaskd] = []
        self.overwrite = False  # `run_evaluator` sets these two from the config
        self.fingerprint: str | None = None
        if postprocessing is not None:  # an overlay appends its transforms after the writer
            transforms = sorted(postprocessing.flatten().transforms, key=lambda step: isinstance(step, WriteMaskd))
            options["postprocessing"] = Compose(transforms)
            self.mask_writers = [transform for transform in transforms if isinstance(transform, WriteMaskd)]
        self.case_loader = CaseLoader(dataset, self.mask_writers)
        super().__init__(device=torch.device("cpu"), val_data_loader=self.case_loader, decollate=False, **options)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        dataset = self.case_loader.dataset
        if not len(dataset):
            raise InputError("dataset_dir is not set: give --dataset_dir")
        if isinstance(self.inferer, SegmentInferer):
            self.inferer.clear_cache()
        with ExitStack() as stack:
            if self.mask_writers:
                finished = [
                    stack.enter_context(
                        writer.open_batch(dataset.data, self.fingerprint, find_series(dataset), self.overwrite)
                    )
                    for writer in self.mask_writers
                ]
                skipped = set.intersection(*finished)
                self.case_loader.indices = [i for i, case in enumerate(dataset.data) if case["output"] not in skipped]
                self.state.epoch_length = len(self.case_loader)
            if len(self.case_loader):
                super().run(global_epoch)

    def _iteration(self, engine: SupervisedEvaluator, case: Data) -> Any:
        while True:
            with collect_failure(self.case_loader.current_path, self.case_loader.failures):
                return self._evaluate_case(case)
            self.state.batch = self.state.output = None
            case = next(self.case_loader.iterator)  # After the last case this raises the failures.

    def _evaluate_case(self, case: Data) -> Any:
        pred = case["pred"] if "pred" in case else self.inferer(case["image"][None], self.network)[0]
        self.state.batch = [case]
        self.state.output = [{key: case[key] for key in ("image", "label") if key in case} | {"pred": pred}]
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output


def find_series(dataset: Dataset) -> str | None:
    """Return the DICOM series that the dataset's reader selects."""
    transforms = Compose(dataset.transform).flatten().transforms
    return next((transform.series for transform in transforms if isinstance(transform, ReadImaged)), None)


class CaseLoader:
    """Iterates over the readable cases at `indices`, and then raises the failures, if any."""

    def __init__(self, dataset: Dataset, mask_writers: list[WriteMaskd]) -> None:
        self.dataset, self.mask_writers = dataset, mask_writers
        self.indices = list(range(len(dataset)))
        self.failures: list[str] = []
        self.iterator: Iterator[Data] = iter(())
        self.current_path = ""

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Data]:
        self.failures, self.iterator = [], self._iterate_cases()
        return self.iterator

    def _iterate_cases(self) -> Iterator[Data]:
        for index, case in prefetch_items(self._read_case, self.indices, self.failures, self._get_path):
            self.current_path = self._get_path(index)
            yield case
        raise_failures(self.failures, len(self.dataset))

    def _get_path(self, index: int) -> str:
        case = self.dataset.data[index]
        path = case.get("image") if isinstance(case, dict) else None
        return path if isinstance(path, str) else f"case {index}"

    def _read_case(self, index: int) -> tuple[int, Data]:
        for writer in self.mask_writers:
            writer.identify_input(self.dataset.data[index])
        return index, self.dataset[index]

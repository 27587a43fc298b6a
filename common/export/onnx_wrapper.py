"""The module that is traced for ONNX export."""

from torch import Tensor, nn

from ..inference.tensor_operations import logits_to_probabilities, preprocess_images, resize_and_argmax
from ..settings import Settings


class OnnxExportWrapper(nn.Module):
    """The whole way from an image (H, W, 3) or CT slices (N, H, W) to label ids and probabilities, for export.

    The probabilities stay at the network's size: at a large photograph's they would take 100 MB for each class.
    Weights that separate objects have a third output at that size, the normalized distance to the object's boundary.
    """

    def __init__(self, network: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.network, self.settings = network, settings

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        is_ct = self.settings.kind == "ct"
        # This transpose cancels the one in `prepare`. ONNX Runtime is slow on a last axis of length 1.
        images = (image[:, None] if image.ndim == 3 else image).permute(0, 2, 3, 1) if is_ct else image[None]
        logits = self.network(preprocess_images(images, self.settings))
        if self.settings.has_objects:
            logits, distances = logits.split(1, dim=1)
        mask = resize_and_argmax(logits, (images.shape[1], images.shape[2]), self.settings.ids)
        scores = logits_to_probabilities(logits)
        if self.settings.has_objects:
            return mask.squeeze(0), scores.squeeze(0), distances[0, 0].sigmoid()
        return (mask, scores) if is_ct else (mask.squeeze(0), scores.squeeze(0))

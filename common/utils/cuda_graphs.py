"""Replays a network as one CUDA graph: both networks are hundreds of kernels, each shorter than its launch."""

import logging
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

EAGER_CALLS = 2  # these compile and tune the kernels, and show that the shape recurs
MAX_GRAPHS = 4  # each keeps its activations' memory


class CudaGraphFunction:
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.calls: Counter[torch.Size] = Counter()
        self.graphs: dict[torch.Size, Callable[[Tensor], Tensor]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        self.calls[x.shape] += 1
        should_capture = self.calls[x.shape] == EAGER_CALLS + 1
        if should_capture and len(self.graphs) >= MAX_GRAPHS:
            logger.info("Shape %s runs without a CUDA graph: the limit of %d is reached.", tuple(x.shape), MAX_GRAPHS)
        elif should_capture:
            try:
                replay = self.capture(x)
                torch.testing.assert_close(replay(x), self.function(x), rtol=0.02, atol=0.02)
                self.graphs[x.shape] = replay
            except (RuntimeError, AssertionError) as error:
                logger.warning("The network runs without a CUDA graph, which failed: %s", error)
        return self.graphs.get(x.shape, self.function)(x)

    def capture(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        graph, inputs = torch.cuda.CUDAGraph(), torch.zeros_like(x)
        with torch.cuda.device(x.device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = self.function(inputs)

        def replay(x: Tensor) -> Tensor:
            inputs.copy_(x)
            graph.replay()
            return outputs.clone()

        return replay

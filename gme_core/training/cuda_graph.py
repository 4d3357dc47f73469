"""Replays a training step as one CUDA graph: its hundred small kernels cost more to launch than to run."""

from collections.abc import Callable

import torch

from gme_core.training.shards import Batch

# The first steps allocate the optimizer's state and the libraries' workspaces, which must not happen in a capture.
EAGER_STEPS = 3


class CudaGraphStep:
    """A replacement for `step`, which must keep its shapes and never read a value back to the host."""

    def __init__(self, step: Callable[[Batch], None], device: torch.device) -> None:
        self.step = step
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.graph = torch.cuda.CUDAGraph()
        self.inputs: Batch | None = None
        self.calls = 0

    def __call__(self, batch: Batch) -> None:
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= EAGER_STEPS:
                # PyTorch asks that the steps before a capture run on a side stream.
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    self.step(batch)
                torch.cuda.current_stream().wait_stream(self.stream)
                return
            if self.inputs is None:
                self.inputs = Batch(*(column.clone() for column in batch))
                # The capture is thread-local, because the thread that loads the next rows may be pinning memory.
                with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                    self.step(self.inputs)
            # A graph reads the tensors that it was captured with, so each batch is copied into those.
            for graph_input, column in zip(self.inputs, batch, strict=True):
                graph_input.copy_(column)
            self.graph.replay()

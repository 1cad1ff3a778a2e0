"""The optimisation loop: Muon for hidden weights and Adam for the rest, on the CPU or as a CUDA graph."""

import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

from spaem.training.unet import UNet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_WARM_UP_STEPS = 150
_DECAY_FRACTION = 0.7
"""The learning rate falls linearly to zero over this final fraction of the run."""
_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_MAX_QUEUED_STEPS = 2
_REPORT_INTERVAL_S = 20


def use_mixed_precision() -> AbstractContextManager[object]:
    """Return the context for a forward pass: bfloat16 on a GPU, and float32 on a CPU."""
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda", cache_enabled=False)


class Trainer:
    """Optimises `network`. `compute_loss` draws a batch on `DEVICE` and returns its scalar loss.

    On a GPU one step is captured as a CUDA graph. `compute_loss` must therefore use fixed shapes and PyTorch's
    random generator, and must neither read a value from the device nor copy one to it.
    """

    def __init__(
        self,
        network: UNet,
        compute_loss: Callable[[], torch.Tensor],
        learning_rate: float = 2e-3,
        weight_decay: float = 0.03,
    ) -> None:
        self.network, self.step_count = network.to(DEVICE), 0
        self._compute_loss, self._peak_rate, self._weight_decay = compute_loss, learning_rate, weight_decay
        self._hidden_weights = [
            layer.get_parameter("weight") for name, layer in network.layers.items() if name not in network.output_names
        ]
        self._momenta = [torch.zeros_like(weight) for weight in self._hidden_weights]
        self._rate, self._loss = torch.zeros((), device=DEVICE), torch.zeros((), device=DEVICE)
        hidden_ids = set(map(id, self._hidden_weights))
        other_parameters = [parameter for parameter in network.parameters() if id(parameter) not in hidden_ids]
        self._adam = torch.optim.Adam(
            other_parameters, self._rate, capturable=DEVICE == "cuda", foreach=DEVICE == "cuda"
        )
        self._stream = torch.cuda.Stream() if DEVICE == "cuda" else None
        self._queued_steps = deque[torch.cuda.Event]()
        self._graph = self._capture_graph(self._stream) if self._stream else None

    @property
    def is_busy(self) -> bool:
        """Whether the GPU still has `_MAX_QUEUED_STEPS` of this trainer's steps to run."""
        while self._queued_steps and self._queued_steps[0].query():
            self._queued_steps.popleft()
        return len(self._queued_steps) >= _MAX_QUEUED_STEPS

    def run_step(self, progress: float) -> None:
        """Run one step, with the learning rate of a run that is `progress` (0 to 1) complete."""
        self.step_count += 1
        factor = min(self.step_count / _WARM_UP_STEPS, 1, (1 - progress) / _DECAY_FRACTION)
        with self._select_stream():
            self._rate.fill_(self._peak_rate * factor)
            if self._graph and self._stream:
                self._graph.replay()
                self._queued_steps.append(self._stream.record_event())
            else:
                self.network.zero_grad()
                self._update_weights()

    def get_loss(self) -> float:
        """Return the exponential moving average of the loss, after waiting for the queued steps."""
        with self._select_stream():
            return self._loss.item()

    def _select_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _capture_graph(self, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        torch.backends.cudnn.benchmark = True
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):  # Allocates the workspaces and Adam's state. The learning rate is still zero.
                self.network.zero_grad()
                self._update_weights()
        torch.cuda.synchronize()
        self.network.zero_grad()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self._update_weights()
        return graph

    def _update_weights(self) -> None:
        loss = self._compute_loss()
        loss.backward()
        parameters = [parameter for parameter in self.network.parameters() if parameter.grad is not None]
        for parameter in parameters:  # One degenerate batch must not destroy the weights.
            parameter.grad.nan_to_num_(0, 0, 0)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        self._adam.step()
        with torch.no_grad():
            self._loss.lerp_(loss.nan_to_num(0, 0, 0), 0.02 + 0.98 * (self._loss == 0))
            for weight, momentum in zip(self._hidden_weights, self._momenta, strict=True):
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                update = _orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM))
                # The scale gives the update the root mean square of an Adam step.
                weight.sub_(self._rate * (self._weight_decay * weight + 0.2 * max(weight.shape) ** 0.5 * update))


def train_networks(
    trainers: Mapping[str, Trainer], step_count: int | None = None, duration_s: float | None = None
) -> None:
    """Run each of the named `trainers` for `step_count` steps, or all for `duration_s` seconds.

    On a GPU they run concurrently, since one small network cannot occupy it. Progress goes to standard error.
    """
    start = last_report = time.monotonic()
    active = dict(trainers)
    while active:
        now = time.monotonic()
        for name, trainer in list(active.items()):
            progress = (now - start) / duration_s if duration_s else trainer.step_count / (step_count or 1)
            if progress >= 1:
                del active[name]
            elif not trainer.is_busy:
                trainer.run_step(progress)
        if now - last_report > _REPORT_INTERVAL_S or not active:
            last_report = now
            states = (f"{name} step {each.step_count} loss {each.get_loss():.4f}" for name, each in trainers.items())
            print(f"{now - start:.0f} s: {'; '.join(states)}", file=sys.stderr, flush=True)


def _orthogonalize_matrix(matrix: torch.Tensor) -> torch.Tensor:
    """Return `matrix` with its singular values moved close to 1, by five Newton-Schulz iterations."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    result = (matrix.T if is_tall else matrix).to(torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    result = result / (result.norm() + 1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(5):
        gram = result @ result.T
        result = torch.addmm(result, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result.T if is_tall else result

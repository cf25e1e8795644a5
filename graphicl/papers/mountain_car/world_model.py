"""The mountain car's world model (B.1), and its training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from graphicl.common.arrays import Arrays, Floats, Ints
from graphicl.common.rng import create_rng
from graphicl.papers.mountain_car.tasks import COAST, HEIGHT, WIDTH, Rollout, compute_empty_scene
from graphicl.sources.devices import override_attribute, prepare_forward_pass, reset_torch_state, to_numpy

LATENT = 64
_SEQUENCE_LENGTH, _BATCH_SIZE, _LEARNING_RATE = 4, 24, 2e-3


class WorldModel(nn.Module):
    """An encoder of two frames, and a decoder of the next. docs/architecture.md gives the reasons for its design."""

    scene: Tensor

    def __init__(self) -> None:
        super().__init__()
        channels = (2, 16, 32, 32, 32)
        convolutions = [
            part for inputs, outputs in pairwise(channels) for part in (nn.Conv2d(inputs, outputs, 4, 2, 1), nn.SiLU())
        ]
        self.encoder = nn.Sequential(
            *convolutions, nn.Flatten(), nn.Linear(32 * HEIGHT * WIDTH // 256, LATENT), nn.LayerNorm(LATENT)
        )
        self.action = nn.Embedding(3, 16)
        self.memory = nn.GRU(LATENT + 16, 64, batch_first=True)
        self.change = nn.Linear(64, LATENT)
        self.decoder = nn.Sequential(
            nn.Linear(LATENT, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, HEIGHT * WIDTH)
        )
        self.shift = nn.Linear(LATENT, 1)
        self.register_buffer("scene", torch.zeros(HEIGHT, WIDTH))

    def extract_foreground(self, frames: Tensor) -> Tensor:
        """Return how much darker than the empty scene each pixel of `frames` is, from 0 to 1."""
        return (self.scene - frames) / 255

    def encode(self, foreground: Tensor) -> Tensor:
        """Return [sequence, step, LATENT] latents of consecutive frames, [sequence, 1 + step, height, width]."""
        pairs = torch.stack([foreground[:, :-1], foreground[:, 1:]], dim=-1).flatten(0, 1).permute(0, 3, 1, 2)
        latents: Tensor = self.encoder(4 * pairs)
        return latents.view(len(foreground), -1, LATENT)

    def predict(self, latents: Tensor, actions: Tensor) -> Tensor:
        """Return the foreground of each next frame, [sequence, step, height, width]."""
        history, _ = self.memory(torch.cat([latents, self.action(actions)], dim=-1))
        foreground: Tensor = self.decoder(latents + self.change(history)) / 4
        return foreground.view(*latents.shape[:2], HEIGHT, WIDTH)

    def compute_loss(self, foreground: Tensor, actions: Tensor) -> Tensor:
        """Return the squared errors of the next frame and of the centroid's shift. Both come from the pixels alone.

        `foreground` is [sequence, 2 + step, height, width], and `actions` is [sequence, step].
        """
        latents, columns = self.encode(foreground[:, :-1]), foreground[:, :-1].sum(dim=2)
        centres = columns @ torch.arange(WIDTH).to(foreground) / columns.sum(dim=-1)
        frame_loss = (self.predict(latents, actions) - foreground[:, 2:]).square().mean() * HEIGHT * WIDTH
        shift_loss: Tensor = (self.shift(latents)[..., 0] - centres.diff()).square().mean()
        return frame_loss + shift_loss


@contextmanager
def _run_deterministically(gradients: bool = False) -> Iterator[None]:
    """Run a pass with deterministic cuDNN kernels."""
    cudnn = torch.backends.cudnn  # cudnn.flags() raises once the caller has set `fp32_precision`.
    with (
        prepare_forward_pass(gradients),
        override_attribute(cudnn, "deterministic", True),
        override_attribute(cudnn, "benchmark", False),
    ):
        yield


class Car:
    """A world model on a device. `get_state` and `restore` carry all that training needs to resume."""

    @reset_torch_state()
    def __init__(self, seed: int, device: str) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(create_rng(seed, "world model").integers(2**31)))
            self.model = WorldModel().to(device)
        self.seed, self.device, self.step = seed, device, 0
        self._optimiser = torch.optim.Adam(self.model.parameters(), fused=True)

    @reset_torch_state()
    def set_scene(self, rollouts: Sequence[Rollout]) -> None:
        """Set the model's empty scene from `rollouts`."""
        self.model.scene.copy_(torch.tensor(compute_empty_scene(rollouts)))

    def train(self, rollouts: Sequence[Rollout], steps: int) -> Iterator[None]:
        """Train up to `steps`, and yield after each. A batch depends only on its step, so resuming changes nothing."""
        frames, actions = (
            self._convert_to_tensor(np.concatenate([getattr(rollout, name) for rollout in rollouts]))
            for name in ("frames", "actions")
        )
        ends = np.cumsum([len(rollout.frames) for rollout in rollouts])
        starts = np.concatenate(
            [
                np.arange(end - len(rollout.frames), end - _SEQUENCE_LENGTH - 1)
                for rollout, end in zip(rollouts, ends, strict=True)
            ]
        )
        while self.step < steps:
            frame_indices = self._convert_to_tensor(
                create_rng(self.seed, "batch", self.step).choice(starts, _BATCH_SIZE)[:, None]
                + np.arange(_SEQUENCE_LENGTH + 2)
            )
            self._optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(
                (self.step + 1) / 50, 1, 2 * (1 - self.step / steps)
            )
            with _run_deterministically(gradients=True):
                foreground = self.model.extract_foreground(frames[frame_indices])
                self._optimiser.zero_grad()
                self.model.compute_loss(foreground, actions[frame_indices[:, 1:-1]]).backward()  # type: ignore[no-untyped-call]
                nn.utils.clip_grad_norm_(self.model.parameters(), 5)
                self._optimiser.step()
            self.step += 1
            yield

    def get_state(self) -> Arrays:
        """Return the weights, Adam's moments and the step count."""
        moments = {
            f"adam.{index}.{name}": value
            for index, moments_by_name in self._optimiser.state_dict()["state"].items()
            for name, value in moments_by_name.items()
        }
        return {name: to_numpy(value) for name, value in (self.model.state_dict() | moments).items()} | {
            "step": np.array(self.step)
        }

    @reset_torch_state()
    def restore(self, state: Arrays) -> None:
        """Load what `get_state` returned."""
        self.model.load_state_dict({name: torch.tensor(state[name]) for name in self.model.state_dict()})
        optimiser_state = self._optimiser.state_dict()
        for name in (name for name in state if name.startswith("adam.")):
            _, index, moment = name.split(".")
            optimiser_state["state"].setdefault(int(index), {})[moment] = torch.tensor(state[name])
        self._optimiser.load_state_dict(optimiser_state)
        self.step = int(state["step"])

    @_run_deterministically()
    def encode_rollout(self, rollout: Rollout) -> tuple[Floats, Floats]:
        """Return the latents of all steps but the first, and the squared errors of (the model, a repeated frame)."""
        foreground = self.model.extract_foreground(self._convert_to_tensor(rollout.frames))
        latents = self.model.encode(foreground[None])[0]
        # In sequences of the length that it was trained on.
        step_count = (len(latents) - 1) // _SEQUENCE_LENGTH * _SEQUENCE_LENGTH
        actions = self._convert_to_tensor(rollout.actions[1 : step_count + 1]).view(-1, _SEQUENCE_LENGTH)
        predicted = self.model.predict(latents[:step_count].view(-1, _SEQUENCE_LENGTH, LATENT), actions).flatten(0, 1)
        errors = [
            (prediction - foreground[2 : step_count + 2]).square().mean().item()
            for prediction in (predicted, foreground[1 : step_count + 1])
        ]
        return to_numpy(latents), np.array(errors)

    @_run_deterministically()
    def decode(self, latents: Floats) -> Floats:
        """Return the [latent, height, width] foreground of the next frame, with no history and no acceleration."""
        rows = self._convert_to_tensor(latents).float()[:, None]
        return to_numpy(self.model.predict(rows, torch.full(rows.shape[:2], COAST, device=self.device))[:, 0])

    @reset_torch_state()
    def _convert_to_tensor(self, array: Floats | Ints) -> Tensor:
        return torch.tensor(array, device=self.device)

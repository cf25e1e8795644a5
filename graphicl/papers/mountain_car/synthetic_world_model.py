"""A world model that is told the car's state, and holds it in a code of known shape."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphicl.common.arrays import Floats
from graphicl.papers.mountain_car.tasks import Rollout, compute_empty_scene

_MIN_POSITION, _TRACK_LENGTH, _MAX_SPEED = -1.2, 1.8, 0.07
_LATENT_WIDTH = 16


@dataclass(frozen=True)
class LatentDesign:
    """A latent that holds the car's coordinate in [0, 1] on a helix, and its velocity.

    Attributes:
        axis_length: The length of the helix's axis.
        radius: The helix's radius.
        turns: The number of turns over the whole track.
        winding_end: The coordinate from which the angle stays constant.
        noise: The standard deviation in each dimension.
        nuisance: Further noise in the dimensions that encode nothing.
        embedding: Either "plainly", with a sign "alternating" along the track, or rotated "by rollout".
        decoding: The coordinate that decoded frames show: that of the "nearest" code, of the axis ("straight"), or of
            the axis plus a term in the radius ("leaky").
    """

    axis_length: float = 4
    radius: float = 3
    turns: float = 1.5
    winding_end: float = 1
    noise: float = 0.05
    nuisance: float = 0
    embedding: Literal["plainly", "alternating", "by rollout"] = "plainly"
    decoding: Literal["nearest", "straight", "leaky"] = "nearest"

    def compute_code(self, coordinates: Floats) -> Floats:
        """Return the [point, 3] points of the helix at these `coordinates`."""
        angles = 2 * np.pi * self.turns * np.minimum(coordinates, self.winding_end)
        return np.column_stack(
            [self.axis_length * coordinates, self.radius * np.cos(angles), self.radius * np.sin(angles)]
        )


def _convert_to_coordinates(positions: Floats) -> Floats:
    """Return the car's `positions` as fractions of the track's length."""
    return (positions - _MIN_POSITION) / _TRACK_LENGTH


class SyntheticWorldModel:
    """The `WorldModel` of a `LatentDesign`. It decodes a latent to the nearest real frame of `rollouts`."""

    def __init__(self, design: LatentDesign, rollouts: Sequence[Rollout]) -> None:
        self.design, self._scene = design, compute_empty_scene(rollouts)
        self._frames = np.concatenate([rollout.frames for rollout in rollouts])
        self._frame_coordinates = _convert_to_coordinates(
            np.concatenate([rollout.states[:, 0] for rollout in rollouts])
        )

    def encode_rollout(self, rollout: Rollout) -> tuple[Floats, Floats]:
        """Return the latents of all steps but the first, and equal prediction errors, as it predicts no frames."""
        design, rng = self.design, np.random.default_rng(zlib.crc32(rollout.states.tobytes()))
        positions, velocities = rollout.states[1:].T
        coordinates = _convert_to_coordinates(positions)
        latents = np.zeros((len(positions), _LATENT_WIDTH))
        latents[:, :4] = np.column_stack(
            [design.compute_code(coordinates), 20 * design.noise * velocities / _MAX_SPEED]
        )
        latents[:, 4:] = rng.normal(0, design.nuisance, latents[:, 4:].shape)
        if design.embedding == "alternating":
            latents *= np.sign(np.sin(60 * coordinates))[:, None]
        if design.embedding == "by rollout":
            latents = latents @ np.linalg.qr(rng.normal(size=(_LATENT_WIDTH, _LATENT_WIDTH)))[0]
        return latents + rng.normal(0, design.noise, latents.shape), np.ones(2)

    def decode(self, latents: Floats) -> Floats:
        """Return the [latent, height, width] foreground of the real frame at each latent's coordinate."""
        design, grid = self.design, np.linspace(0, 1, 200)
        coordinates = latents[:, 0] / design.axis_length
        if design.decoding == "leaky":
            coordinates = coordinates + 0.2 * (np.linalg.norm(latents[:, 1:3], axis=1) / design.radius) ** 4
        if design.decoding == "nearest":
            coordinates = grid[((latents[:, None, :3] - design.compute_code(grid)) ** 2).sum(axis=-1).argmin(axis=1)]
        frame_indices = np.abs(coordinates[:, None] - self._frame_coordinates).argmin(axis=1)
        foreground: Floats = (self._scene - self._frames[frame_indices]) / 255
        return foreground

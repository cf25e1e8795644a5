"""Rollouts of gymnasium's MountainCar-v0 under the second paper's two policies (B.1)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from graphicl.common.arrays import Floats, Ints

HEIGHT, WIDTH = 64, 96
LEFT, COAST, RIGHT = 0, 1, 2


@dataclass(frozen=True)
class Rollout:
    """One episode."""

    frames: NDArray[np.uint8]  # [step, height, width], grey
    states: Floats  # [step, (position, velocity)]
    actions: Ints  # [step], taken after that frame


def compute_empty_scene(rollouts: Sequence[Rollout]) -> Floats:
    """Return the [height, width] background: each pixel at its lightest, since the car is dark on a light scene."""
    scene: Floats = np.max([rollout.frames.max(axis=0) for rollout in rollouts], axis=0).astype(np.float32)
    return scene


def sample_policy(rng: np.random.Generator) -> Callable[[int, float], int]:
    """Return a function from (step, velocity) to an action: noisy momentum with probability 0.7, else a square wave."""

    def follow_momentum(_: int, velocity: float) -> int:
        """Return the action that pushes along `velocity`, or with probability 0.4 a random one."""
        if rng.random() < 0.4:
            return int(rng.integers(3))
        return RIGHT if velocity > 0 else LEFT

    if rng.random() < 0.7:
        return follow_momentum
    period = int(rng.integers(5, 26))
    return lambda step, _: RIGHT if step // period % 2 else LEFT


def create_environment() -> Any:
    """Return gymnasium's MountainCar-v0. It renders off screen, so it needs no display."""
    import gymnasium

    return gymnasium.make("MountainCar-v0", render_mode="rgb_array")


def sample_rollout(environment: Any, rng: np.random.Generator) -> Rollout:
    """Return one episode of `environment` under a random policy."""
    state, _ = environment.reset(seed=int(rng.integers(2**31)))
    choose_action = sample_policy(rng)
    frames, states, actions = [], [], list[int]()
    while True:
        green_channel = Image.fromarray(np.ascontiguousarray(environment.render()[..., 1]))
        frames.append(np.asarray(green_channel.resize((WIDTH, HEIGHT), Image.Resampling.BOX)))
        states.append(state)
        actions.append(choose_action(len(actions), state[1]))
        state, _, is_terminated, is_truncated, _ = environment.step(actions[-1])
        if is_terminated or is_truncated:
            return Rollout(np.stack(frames), np.array(states), np.array(actions))

"""Renders the mountain car's rollouts, trains its world model, and saves the weights in the store."""

import time
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from graphicl.errors import MeasurementError
from graphicl.measuring import Study
from graphicl.papers.mountain_car import tasks as mountain_car

if TYPE_CHECKING:
    from graphicl.papers.mountain_car.world_model import Car

_STEPS_BETWEEN_SAVES = 200


class Rollouts:
    """The profile's rollouts. They are rendered at most once, and only if something is missing from the store."""

    def __init__(self, study: Study) -> None:
        self.study = study

    @cached_property
    def all_rollouts(self) -> list[mountain_car.Rollout]:
        """The training rollouts, followed by the unseen ones."""
        if not (find_spec("gymnasium") and find_spec("pygame")):
            raise MeasurementError("the vision claims need gymnasium: in graphicl's clone, run pip install '.[vision]'")
        sizes = self.study.profile.car
        names = [
            *(("training", index) for index in range(sizes.rollouts)),
            *(("unseen", index) for index in range(sizes.unseen_rollouts)),
        ]
        rollouts = []
        with (
            mountain_car.create_environment() as environment,
            self.study.track_progress("rollouts", len(names)) as advance,
        ):
            for name in names:
                rollouts.append(mountain_car.sample_rollout(environment, self.study.random("rollout", *name)))
                advance(1)
        return rollouts

    @property
    def training(self) -> list[mountain_car.Rollout]:
        """The training rollouts."""
        return self.all_rollouts[: self.study.profile.car.rollouts]


def train_car(study: Study, rollouts: Rollouts, steps: int, key: str) -> "Car":
    """Return the world model after `steps` training steps. Training resumes from the checkpoint under `key`."""
    from graphicl.papers.mountain_car.world_model import Car

    car = Car(study.seed, study.model.device)

    def restore_if_trained() -> bool:
        """Load any saved checkpoint into the model, and return whether its training is complete."""
        if (checkpoint := study.store.get(key)) is not None:
            car.restore(checkpoint)
        return checkpoint is not None and car.step >= steps

    if not restore_if_trained():
        with study.acquire_lock(key, "training"):
            if not restore_if_trained():
                _train_and_save(study, car, rollouts.training, steps, key)
    return car


def _train_and_save(study: Study, car: "Car", rollouts: list[mountain_car.Rollout], steps: int, key: str) -> None:
    """Train `car` up to `steps` steps, and save its checkpoints under `key`."""
    car.set_scene(rollouts)
    start_time = time.perf_counter()
    with study.track_progress("training", steps - car.step) as advance:
        for _ in car.train(rollouts, steps):
            advance(1)
            if car.step % _STEPS_BETWEEN_SAVES == 0:
                study.store.put(key, car.get_state())
    study.store.put(key, car.get_state())
    study.cost.model_seconds += time.perf_counter() - start_time

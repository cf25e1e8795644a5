"""Probes and steers a world model of the mountain car (B.1), whose latents are kept in the store."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import Protocol

import numpy as np
import pandas as pd

from graphicl.common.arrays import Arrays, Floats
from graphicl.measuring import Study
from graphicl.papers.manifold_steering.estimators.isometry import Distances, compute_distances
from graphicl.papers.manifold_steering.estimators.matched import Charts
from graphicl.papers.manifold_steering.estimators.paths import compute_nearest_bhattacharyya, compute_path_recovery
from graphicl.papers.manifold_steering.estimators.pullback import WAYPOINTS, optimise_pullback
from graphicl.papers.manifold_steering.tasks import sample_pairs
from graphicl.papers.mountain_car.estimators import (
    BEHAVIOUR_BINS,
    END_POINTS,
    Track,
    average_in_bins,
    find_nearest_frame,
    predict_ridge,
)
from graphicl.papers.mountain_car.tasks import Rollout, compute_empty_scene
from graphicl.papers.mountain_car.training import Rollouts
from graphicl.sources import compute_digest, fingerprint_modules

_WAYPOINT_COUNT = 50


class WorldModel(Protocol):
    """What the claims need of a world model."""

    def encode_rollout(self, rollout: Rollout) -> tuple[Floats, Floats]:
        """Return the latents of all steps but the first, and the squared errors of (the model, a repeated frame)."""

    def decode(self, latents: Floats) -> Floats:
        """Return how much darker than the empty scene each latent's frame is, [latent, height, width]."""


class CarRun:
    """A world model on its rollouts: probes of its latents, their manifolds, and paths along them."""

    def __init__(self, study: Study, rollouts: Rollouts, key: str, load: Callable[[], WorldModel]) -> None:
        """Call `load` only if the store lacks a result. `key` must cover all that determines the model."""
        self.study, self.rollouts, self._key, self._sizes = study, rollouts, key, study.profile.car
        self._get_model = cache(load)
        self._get_track = cache(
            lambda scale: self.track if scale == 1 else replace(self.track, temperature_scale=scale)
        )

    @cached_property
    def encodings(self) -> Arrays:
        """The model's latents on all rollouts, from the store if it has them.

        `rollout`, `latents` and `states` have a row for each step, and `errors` one for each rollout. `scene` is the
        empty scene, and `templates` the mean real foreground at each of `template_coordinates`.
        """
        key = compute_digest(self._key, fingerprint_modules(__name__), "encodings", self._sizes.unseen_rollouts)
        if (encodings := self.study.store.get(key)) is None:
            encodings = self._encode_rollouts()
            self.study.store.put(key, encodings)
        return encodings

    def _encode_rollouts(self) -> Arrays:
        """Compute the arrays of `encodings`, which loads the model."""
        rollouts, training_rollouts = self.rollouts.all_rollouts, self.rollouts.training
        latents, errors = zip(*map(self._get_model().encode_rollout, rollouts), strict=True)
        scene = compute_empty_scene(training_rollouts)
        encodings = {
            "rollout": np.repeat(np.arange(len(rollouts)), list(map(len, latents))),
            "latents": np.concatenate(latents),
            "states": np.concatenate([rollout.states[1:] for rollout in rollouts]),
            "errors": np.array(errors),
            "scene": scene,
        }
        frames = np.concatenate(
            [rollout.frames[1:].reshape(len(rollout.frames) - 1, -1) for rollout in training_rollouts]
        )
        coordinates, mean_frames, _ = average_in_bins(self._fit_track(encodings).coordinates, frames, BEHAVIOUR_BINS)
        templates = ((scene.ravel() - mean_frames) / 255).astype(np.float32)
        return encodings | {"template_coordinates": coordinates, "templates": templates}

    def _fit_track(self, encodings: Arrays) -> Track:
        """Return the manifolds that are fitted to the training rollouts' latents and positions."""
        is_training = encodings["rollout"] < self._sizes.rollouts
        return Track(encodings["latents"][is_training].astype(float), encodings["states"][is_training, 0].astype(float))

    @cached_property
    def track(self) -> Track:
        """The manifolds, fitted to the training rollouts."""
        return self._fit_track(self.encodings)

    def tabulate_prediction_errors(self) -> pd.DataFrame:
        """Return a row for each unseen rollout: the squared error of the predicted frame, and of a repeated one."""
        return pd.DataFrame(self.encodings["errors"][self._sizes.rollouts :], columns=["model", "copy"])

    def tabulate_probes(self) -> pd.DataFrame:
        """Return a row for each step of the unseen rollouts: the true position and velocity, and the probed ones."""
        rollout, latents, states = (self.encodings[name] for name in ("rollout", "latents", "states"))
        is_unseen = rollout >= self._sizes.rollouts
        predictions = predict_ridge(latents[~is_unseen], states[~is_unseen].astype(float), latents[is_unseen])
        columns = ["position", "velocity", "probed_position", "probed_velocity"]
        return pd.DataFrame(np.hstack([states[is_unseen], predictions]), columns=columns).assign(
            rollout=rollout[is_unseen]
        )

    def compute_geodesics(self, temperature_scale: float = 1) -> Distances:
        """Return the distances between end points along both manifolds, at this multiple of τ."""
        track = self._get_track(temperature_scale)
        return compute_distances(Charts(track.chart, track.chart), track.activation, track.behaviour, 0)

    def build_paths(self, start: int, end: int, waypoint_count: int) -> dict[str, Floats]:
        """Return the [waypoint, width] latents of the "manifold" path and the "chord" between two end points."""
        manifold = self.track.activation(self.track.chart.compute_path(start, end, waypoint_count))
        return {"manifold": manifold, "chord": np.linspace(manifold[0], manifold[-1], waypoint_count)}

    def decode(self, latents: Floats) -> Floats:
        """Return `WorldModel.decode` of the `latents`."""
        return self._get_model().decode(latents)

    def tabulate_paths(self, temperature_scale: float = 1) -> pd.DataFrame:
        """Return a row for each sampled pair of end points, at this multiple of τ.

        For both paths it has E_BC, and the mean error of the car's coordinate in the decoded frames. `pullback` and
        `chord` are those paths' R² against the manifold path.
        """
        pairs = sample_pairs(END_POINTS, self._sizes.pairs, self.study.random("car pairs"))

        def measure_pairs() -> Arrays:
            """Return the columns of the table, with a row for each sampled pair of end points."""
            rows = pd.DataFrame(
                [self._measure_pair(self._get_track(temperature_scale), *pair) for pair in pairs.tolist()]
            )
            return {str(name): column.to_numpy() for name, column in rows.items()}

        inputs = ("car paths", self._key, self._sizes.unseen_rollouts, pairs, float(temperature_scale))
        return pd.DataFrame(self.study.get_or_compute(inputs, measure_pairs))

    def _measure_pair(self, track: Track, start: int, end: int) -> dict[str, float]:
        """Return the row of `paths` for one pair."""
        row = dict[str, float](start=start, end=end)
        paths = self.build_paths(start, end, _WAYPOINT_COUNT)
        natural_outputs = track.behaviour(track.chart.build_dense_grid())
        intended_coordinates = track.chart.compute_path(start, end, _WAYPOINT_COUNT)[:, 0]
        for name, path in paths.items():
            template_indices = find_nearest_frame(self.decode(path), self.encodings["templates"])
            decoded_coordinates = self.encodings["template_coordinates"][template_indices]
            energies = compute_nearest_bhattacharyya(natural_outputs, track.compute_distributions(path))
            row[f"{name}_energy"] = float(energies.sum())
            row[f"{name}_frame_error"] = float(np.abs(decoded_coordinates - intended_coordinates).mean())

        def compute_roots(path: Floats) -> tuple[Floats, Callable[[Floats], Floats]]:
            """Return the square roots of the distributions along `path`, and a function to backpropagate."""
            roots = np.sqrt(track.compute_distributions(path))
            return roots, lambda root_gradient: track.backpropagate(path[0], root_gradient[0])[None]

        targets = np.abs(track.behaviour(track.chart.compute_path(start, end, WAYPOINTS)))
        end_latents = paths["chord"][None, [0, -1]]
        (pullback,) = optimise_pullback(lambda _: compute_roots, np.array([0]), end_latents, targets[None], steps=50)
        return row | {
            "pullback": compute_path_recovery(pullback, paths["manifold"]),
            "chord": compute_path_recovery(paths["chord"], paths["manifold"]),
        }

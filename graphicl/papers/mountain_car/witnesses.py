"""The witnesses of the mountain car's claims: synthetic world models, on real rollouts."""

from typing import Any

from graphicl.measuring import ModelInfo, Study
from graphicl.papers.mountain_car.experiments import NO_LANGUAGE_MODEL
from graphicl.papers.mountain_car.run import CarRun
from graphicl.papers.mountain_car.synthetic_world_model import LatentDesign, SyntheticWorldModel
from graphicl.papers.mountain_car.training import Rollouts
from graphicl.profile import Profile
from graphicl.sources import Store, compute_digest, compute_fingerprint, fingerprint_modules, open_source_study
from graphicl.witness import Witness

# By seed, for the latest one only. Rendering takes longer than all the rest, so one seed's witnesses share it.
_cached_rollouts: dict[int, Rollouts] = {}


def build_car_witness(description: str, **design_fields: Any) -> Witness:
    """Return the witness of a synthetic world model, whose `LatentDesign` has these fields."""

    def open_study(profile: Profile, seed: int, store: Store) -> Study:
        design = LatentDesign(**design_fields)
        info = ModelInfo(description, "", "reference", {})
        study = open_source_study(info, profile, seed, store, None, {}, NO_LANGUAGE_MODEL)
        if seed not in _cached_rollouts:
            _cached_rollouts.clear()
            _cached_rollouts[seed] = Rollouts(study)
        rollouts = _cached_rollouts[seed]
        key = compute_digest(compute_fingerprint(design), fingerprint_modules(__name__), seed, dict(profile.car))
        run = CarRun(study, rollouts, key, lambda: SyntheticWorldModel(design, rollouts.training))
        return study.override_experiments(car=lambda: run)

    return Witness(description, open_study)


HELIX = build_car_witness("the paper's account, planted in a helix")
ALTERNATING = build_car_witness("a code whose sign alternates along the track", embedding="alternating")
MEMORISED = build_car_witness("a code of its own for each rollout", embedding="by rollout")
COILED = build_car_witness(
    "a straight code with a small coil in one part", axis_length=20, radius=0.5, turns=20, winding_end=0.45, noise=0.4
)
SCATTERED = build_car_witness(
    "a slim helix, with latents scattered as far as its chords lie", axis_length=12, radius=1, turns=2, noise=0.3
)
DIFFUSE = build_car_witness(
    "a gentle arc in a wide cloud, whose blur no path near it gives", axis_length=8, radius=1.5, turns=0.6, nuisance=1.5
)
BLIND_TO_THE_CURL = build_car_witness("a helix whose decoder reads only its axis", decoding="straight")
LEAKY = build_car_witness("a helix whose curl misplaces the car", decoding="leaky", turns=3)

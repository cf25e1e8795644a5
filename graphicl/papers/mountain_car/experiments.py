"""The mountain car as a subject of its own, with its own report and baseline."""

from importlib.metadata import version
from importlib.util import find_spec
from typing import Annotated

from pydantic import Field
from rich.console import Console

from graphicl.measuring import ModelInfo, Study
from graphicl.papers.mountain_car import training
from graphicl.papers.mountain_car.figures import draw_car_frames, draw_car_latents, tabulate_car
from graphicl.papers.mountain_car.run import CarRun
from graphicl.papers.mountain_car.training import Rollouts, train_car
from graphicl.profile.values import Count, Section
from graphicl.registry import register_control, register_source
from graphicl.registry.decorator import experiment
from graphicl.sources import Settings, Store, compute_digest, fingerprint_modules, open_source_study

MOUNTAIN_CAR = "mountain-car"
UNTRAINED = "untrained encoder"
NO_LANGUAGE_MODEL = "the mountain car is no language model"


class CarSizes(Section):
    """The rollouts to train and to test on, and the pairs of end points to steer between."""

    rollouts: Annotated[int, Field(ge=1, le=2000)]
    unseen_rollouts: Annotated[int, Field(ge=1, le=2000)]
    training_steps: Annotated[int, Field(ge=1, le=1_000_000)]
    pairs: Count


def _create_trained_run(steps: int, study: Study, rollouts: Rollouts) -> CarRun:
    """Return the run of a model after `steps` training steps, with its latents already computed."""
    info = study.model
    key = compute_digest(
        info.revision, info.device.partition(":")[0], info.versions, study.seed, study.profile.car.rollouts, steps
    )
    run = CarRun(study, rollouts, key, lambda: train_car(study, rollouts, steps, key))
    run.track  # noqa: B018 (An error in training then belongs to this experiment.)
    return run


@experiment(sizes=CarSizes, table=tabulate_car, figure=[draw_car_latents, draw_car_frames], source=MOUNTAIN_CAR)
def car(study: Study, sizes: CarSizes) -> CarRun:
    """The mountain car's world model, trained on first use, with its latents and its manifolds."""
    return _create_trained_run(sizes.training_steps, study, Rollouts(study))


@register_control(UNTRAINED, "an untrained encoder", waives_preconditions=True)
def build_untrained_control(study: Study) -> Study:
    """Return the study of an untrained model, which shows what passes although the probes fail."""
    return study.override_experiments(car=lambda: _create_trained_run(0, study, study.car().rollouts))


@register_source(MOUNTAIN_CAR, "graphicl's own world model of the mountain car", marker="vision")
def open_car(name: str, settings: Settings, store: Store, console: Console | None) -> Study:
    """Return the study of the mountain car's world model, which is trained on first use."""
    from graphicl.sources import devices

    device = devices.choose_device(settings.device)
    versions = {library: version(library) for library in ("torch", "gymnasium") if find_spec(library)}
    revision = fingerprint_modules(training.__name__)[:16]
    info = ModelInfo(name, revision, "world model", versions, device=device, hardware=devices.describe_hardware(device))
    profile = settings.choose_profile()
    study = open_source_study(info, profile, settings.seed, store, console, {"car": car}, NO_LANGUAGE_MODEL)
    for deviation in (
        "These verdicts are about graphicl's stand-in for the authors' model, changed until its probes held",
        "The encoder sees two frames, and is also trained to give the shift between them",
        "The next frame is a residual on the latent, drawn on the empty scene",
        "τ is the latents' scatter about the spline, and not 0.5",
    ):
        study.add_deviation(deviation)
    return study

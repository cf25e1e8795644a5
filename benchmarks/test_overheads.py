"""Overheads outside the model: start-up, the estimators, the report, and a rerun through each interface."""

import subprocess
import sys

import numpy as np
import pytest

import graphicl
from graphicl.estimators import patching
from graphicl.papers.graph_learning.estimators import behaviour, planes, steering, strict, transitions
from graphicl.papers.graph_learning.estimators.belief import BeliefFits
from graphicl.papers.graph_learning.estimators.complexity_prior import estimate_complexity_penalty
from graphicl.report.output_directory import redraw_run
from tests.helpers.paths import ROOT

PROFILES = pytest.mark.parametrize("profile", ["quick", "paper"])
MODEL_NAME = "reference:believer"


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("overheads")


def build_options(profile, output_directory):
    return [
        f"--model={MODEL_NAME}",
        f"--profile={profile}",
        f"--store={output_directory}",
        f"--report-dir={output_directory}/{profile}",
    ]


@pytest.mark.benchmark(group="start-up")
@pytest.mark.parametrize("command", ["graphicl --help", "pytest claims --collect-only"])
def test_start_up(time_function, command):
    assert time_function(lambda: run_python("-m", *command.split())).returncode == 0


@pytest.mark.benchmark(group="a rerun from the store, on the believer")
@PROFILES
@pytest.mark.parametrize("interface", ["pytest claims -m gpu", "graphicl check"])
def test_rerun(time_function, interface, profile, output_directory):
    assert (
        "supported"
        in time_function(
            lambda: run_python("-m", *interface.split(), *build_options(profile, output_directory)), rounds=2
        ).stdout
    )


@pytest.mark.benchmark(group="an experiment from the store through the Python API, on the believer")
@PROFILES
@pytest.mark.parametrize("experiment", ["geometry", "patching", "steering", "own_counts", "unseen_edges"])
def test_api(time_function, experiment, profile, output_directory):
    assert len(
        time_function(
            lambda: getattr(graphicl.load(MODEL_NAME, profile=profile, store=output_directory), experiment)(), rounds=2
        )
    )


def _estimate_curve_statistics(study):
    fits = BeliefFits(study.behaviour("disjoint"))
    return (
        estimate_complexity_penalty(fits),
        behaviour.estimate_criterion_difference(fits, "AIC"),
        transitions.estimate_transition_shift(fits, "all tokens"),
    )


ESTIMATORS = {
    "curves": _estimate_curve_statistics,
    "angle": lambda study: [planes.estimate_subspace_angle(study.crossed())],
    "patch": lambda study: [patching.patch_effect(study.patching(), 30)],
    "steering": lambda study: [steering.estimate_min_increase(study.steering(), [0.5, 1, 2, 5])],
    "counts": lambda study: [strict.estimate_matched_count_difference(study.own_counts())],
}


@pytest.mark.benchmark(group="estimators with their intervals, on the believer")
@PROFILES
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator(time_function, name, profile, output_directory):
    study = graphicl.load(MODEL_NAME, profile=profile, store=output_directory)
    assert np.isfinite([estimate.value for estimate in time_function(lambda: ESTIMATORS[name](study), rounds=2)]).all()


@pytest.mark.benchmark(group="drawing the report")
@PROFILES
def test_report(time_function, profile, output_directory):
    report_directory = output_directory / profile / "reference--believer"
    if not report_directory.exists():
        run_python("-m", "graphicl", "check", *build_options(profile, output_directory))
    time_function(lambda: redraw_run(report_directory), rounds=2)
    assert (report_directory / "report.html").stat().st_size > 100_000

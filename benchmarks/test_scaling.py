"""Time and memory at 10× the walks and pairs. The model is tiny, so that graphicl's overhead dominates."""

import subprocess
import sys

import pytest

from graphicl.profile import load_profile
from tests.helpers.models import save_tiny_model

SCALED_KEYS = {
    "behaviour": ["walks", "training_walks"],
    "geometry": ["walks", "structureless_walks"],
    "patching": ["pairs"],
    "steering": ["pairs", "training_contexts"],
}
SCRIPT = """
import sys, graphicl
from graphicl.papers.graph_learning.estimators import complexity_prior
from graphicl.papers.graph_learning.estimators import geometry
from graphicl.papers.graph_learning.estimators import steering
from graphicl.estimators import patching
study = graphicl.load(sys.argv[1], profile=sys.argv[2], store=sys.argv[3], device="cpu")
complexity_prior.estimate_complexity_penalty(study.belief_fits("disjoint"))
geometry.estimate_graph_recovery(study.geometry(), "grid")
steering.estimate_min_increase(study.steering(), [0.5, 1, 2, 5])
patching.patch_effect(study.patching(), 30)
# Linux only. getrusage would report the parent process's peak RSS, if that is higher.
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.benchmark(group="the first paper under quick, and at ten times its size")
@pytest.mark.parametrize("scale_factor", [1, 10])
def test_scaling(time_function, scale_factor, tmp_path, capsys):
    quick_profile = load_profile("quick").to_content()
    lines = (
        f"{section}.{key} = {scale_factor * quick_profile[section][key]}"
        for section, keys in SCALED_KEYS.items()
        for key in keys
    )
    (tmp_path / "scaled.toml").write_text("\n".join(lines))
    command = [
        sys.executable,
        "-c",
        SCRIPT,
        save_tiny_model("llama", tmp_path / "model", max_position_embeddings=2048),
        tmp_path / "scaled.toml",
        tmp_path,
    ]
    peak_kib = time_function(
        lambda: subprocess.run(command, check=True, capture_output=True, text=True).stdout, rounds=1
    )
    with capsys.disabled():
        print(f"\n{scale_factor} times the size: {int(peak_kib) / 1024:.0f} MiB at most")

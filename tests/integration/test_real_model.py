"""Tests on the pretrained SmolLM2-135M, which they download from the hub."""

import json
import re

import numpy as np
import pytest
import transformers

import graphicl
from graphicl.execution.settings import SMALL_MODEL
from graphicl.papers.graph_learning.experiments.patching import build_pair_trials
from graphicl.papers.graph_learning.vocabulary import Vocabulary
from tests.helpers.batches import create_batch
from tests.helpers.forward_passes import build_edits, compute_edited_logits, compute_expected_logits, load_eager_model
from tests.helpers.paths import ROOT
from tests.helpers.processes import run_python

pytestmark = pytest.mark.network


def test_replay_full_passes_and_transformer_lens_agree(tmp_path):
    studies = [
        graphicl.load(SMALL_MODEL, profile="smoke", engine=engine, device="cpu", dtype="float32", store=tmp_path)
        for engine in ("replay", "transformer-lens")
    ]
    prompts = build_pair_trials(studies[0], 1, 200, 1)[0].prompts
    blocks = [13, 22, 28]
    vocabulary = Vocabulary.from_study(studies[0])
    tokens = vocabulary.get_token_ids(vocabulary.build_graphs("closed"))
    engines = [study.runner.loaded_engine for study in studies]
    caches = [create_batch(engine, prompts, studies[0].model).cache(blocks) for engine in engines]
    replay_logits, transformer_lens_logits = (
        compute_edited_logits(cache, build_edits(cache, blocks), tokens) for cache in caches
    )
    full_pass_logits = compute_expected_logits(
        load_eager_model(SMALL_MODEL), prompts, build_edits(caches[0], blocks), tokens
    )
    assert [engine.name for engine in engines] == ["replay", "transformer-lens"]
    assert np.ptp(full_pass_logits, axis=1).min() > 0.1, "the edits must change the logits"
    np.testing.assert_allclose(replay_logits, full_pass_logits, atol=1e-4, rtol=0)
    np.testing.assert_allclose(replay_logits, transformer_lens_logits, atol=1e-4, rtol=0)


def test_smoke_run_has_no_errors_and_rerun_reproduces_it_from_the_store(tmp_path):
    def run_claims(new_interpreter=False):
        """Run the first paper's claims on the store in `tmp_path`, and return the output and the report."""
        options = [f"--model={SMALL_MODEL}", "--profile=smoke", f"--store={tmp_path}/store", f"--report-dir={tmp_path}"]
        options += ["--save-baseline", f"--baseline={tmp_path}/base.json"]
        arguments = ["-m", "pytest", "claims/graph_learning", "-m", "gpu", *options]
        process = run_python(*arguments, cwd=ROOT, new_interpreter=new_interpreter)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout, json.loads((tmp_path / "HuggingFaceTB--SmolLM2-135M" / "report.json").read_text())

    output, first_report = run_claims()
    _, second_report = run_claims(new_interpreter=True)  # The keys must not depend on the hash seed.
    verdicts = {(claim["id"], *claim["params"].values()): claim["verdict"] for claim in first_report["claims"]}
    assert verdicts["behaviour.learns-graph", "ring"] == "supported"
    assert verdicts["patching.rises-with-depth",] == "supported"
    assert {claim for (claim, *_), verdict in verdicts.items() if verdict == "error"} == set()
    assert set(first_report["substituted_words"]) == {"scarf", "ember", "ruby"}
    summary = output[output.index("claims on") :].split("report:")[0]
    assert max(map(len, summary.splitlines())) <= 100
    assert second_report["claims"] == first_report["claims"]
    assert first_report["cost"]["replays"] > 0
    assert second_report["cost"] | {"total_seconds": 0} == dict.fromkeys(first_report["cost"], 0)
    figure_names = {path.stem for path in tmp_path.glob("*/figures/*.png")}
    assert {"accuracy", "components", "patching", "steering"} <= figure_names


def test_manifold_steering_prompts_match_their_tokenized_text(tmp_path):
    study = graphicl.load(SMALL_MODEL, profile="paper", store=tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    assert study.task_run("next-month").prompts[0].ids.tolist() == tokenizer.encode("The month after January is")
    walk = study.task_run("cylinder").prompts[0].ids.tolist()
    text = tokenizer.decode(walk)
    assert re.fullmatch(r"([a-z]+\|){2048}", text)
    assert tokenizer.encode(text) == walk

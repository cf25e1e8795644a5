"""The examples that edit a model, and edits of GPT-2 compared with TransformerLens."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import graphicl
from graphicl.edits import Replace
from graphicl.models.engines.transformer_lens import TransformerLensBackend
from graphicl.report.schema import Report
from tests.helpers.cli import run_cli
from tests.helpers.paths import ROOT

GPT2 = "openai-community/gpt2"


@pytest.mark.network
def test_ioi_example_finds_the_known_name_movers_of_gpt2(tmp_path):
    run_cli(
        "check",
        ROOT / "examples/ioi",
        "-k",
        "ioi.",
        f"--model={GPT2}",
        "--profile=smoke",
        "--store=store",
        cwd=tmp_path,
    )
    (directory,) = (tmp_path / "reports/runs").iterdir()
    (result,) = Report.read(directory / "report.json").claims
    effects = pd.read_csv(directory / "tables/ioi-patching.csv").groupby(["block", "head"])["moved"].mean()
    assert result.verdict == "supported"
    assert (9, 9) in effects.nlargest(5).index
    assert effects.idxmin() == (10, 7)


def test_plane_example_runs_with_its_figure(tmp_path):
    arguments = ["-k", "plane.", "--model=reference:induction", "--profile=quick", "--store=store"]
    run_cli("check", ROOT / "examples/graph_plane", *arguments, cwd=tmp_path)
    (directory,) = (tmp_path / "reports/runs").iterdir()
    result = Report.read(directory / "report.json").results_by_label["plane.projection-costs-accuracy"]
    assert result.verdict == "supported"
    assert (directory / "figures/plane-projection.png").exists()


@pytest.mark.network
@torch.no_grad()
def test_patches_of_gpt2_match_transformer_lens_at_every_site(tmp_path):
    study = graphicl.load(GPT2, profile="smoke", device="cpu", store=tmp_path)
    bridge = TransformerLensBackend(
        transformers.AutoModelForCausalLM.from_pretrained(GPT2), study.model.tokenizer
    ).bridge
    clean = ["When Mary and John went to the shops, John gave it to", "Then Tom and Amy met, and Tom waved to"]
    corrupt = ["When Mary and John went to the shops, Mary gave it to", "Then Tom and Amy met, and Amy waved to"]
    hook_names = {"residual": "hook_out", "attention": "attn.hook_out", "mlp": "mlp.hook_out", "head": "attn.hook_z"}
    targets = [(4, -4, "residual", None), (8, -1, "attention", None), (0, -4, "mlp", None), (9, -1, "head", 9)]
    edits = []
    for block, position, site, head in targets:
        states = study.states(clean, block, position, site=site)[:, 0, 0]
        edits.append(Replace(block, states if head is None else states[:, head], position, site, head))
    tokens = np.arange(1000, 1050)
    outputs = study.edited(corrupt, edits, tokens)[:, :, 0]
    for texts, prompt_outputs in zip(zip(clean, corrupt, strict=True), outputs, strict=True):
        clean_ids, corrupt_ids = (torch.tensor([study.model.tokenizer.encode(text)]) for text in texts)
        clean_activations = bridge.run_with_cache(clean_ids)[1]
        for (block, position, site, head), actual in zip(targets, prompt_outputs, strict=True):
            name = f"blocks.{block}.{hook_names[site]}"
            index = (0, position) if head is None else (0, position, head)

            def patch_activation(activation, hook, name=name, index=index, source=clean_activations):
                activation[index] = source[name][index]
                return activation

            logits = bridge.run_with_hooks(corrupt_ids, fwd_hooks=[(name, patch_activation)])
            np.testing.assert_allclose(actual, logits[0, -1].log_softmax(-1)[tokens], atol=1e-4)

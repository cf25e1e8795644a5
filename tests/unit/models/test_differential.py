"""A study's outputs equal a plain transformers or peft forward pass, however the model and the prompts are given.

GRAPHICL_EXAMPLES sets the number of examples, for a long run.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, event, given, reject, settings, strategies

import graphicl
from graphicl.edits import Add
from graphicl.models.runtime.hooked_model import unwrap_adapter
from tests.helpers import variations
from tests.helpers.forward_passes import compute_expected, save_checkpoint
from tests.helpers.models import ARCHITECTURES, SIZES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TEXTS = strategies.lists(
    strategies.lists(strategies.sampled_from(["apple", "bird", "car", "egg", "house"]), min_size=2, max_size=30).map(
        lambda words: " ".join([*words, "the"])
    ),
    min_size=1,
    max_size=3,
)


@settings(max_examples=int(os.environ.get("GRAPHICL_EXAMPLES", "25")), phases=[Phase.generate])
@given(
    architecture=strategies.sampled_from(list(ARCHITECTURES)),
    is_tied=strategies.booleans(),
    adapter_name=strategies.none() | strategies.sampled_from(variations.ADAPTERS),
    vocabulary_size=strategies.sampled_from([256, 256, 200, 264]),
    saves_embeddings=strategies.sampled_from(["auto", True]),
    is_in_memory=strategies.booleans(),
    change=strategies.sampled_from(list(variations.MODEL_CHANGES)),
    torch_state=strategies.sampled_from(list(variations.TORCH_STATES)),
    input_form=strategies.sampled_from(list(variations.INPUT_FORMS)),
    texts=TEXTS,
    positions=strategies.sampled_from([(-1,), (2,), (-2, 1)]),
)
@pytest.mark.slow
def test_outputs_equal_a_plain_forward_pass(
    architecture,
    is_tied,
    adapter_name,
    vocabulary_size,
    saves_embeddings,
    is_in_memory,
    change,
    torch_state,
    input_form,
    texts,
    positions,
):
    tokenizer = variations.build_chat_tokenizer()
    token_ids = tokenizer(texts)["input_ids"]
    if not (is_in_memory or change in variations.PROCESS_WIDE_CHANGES):
        change = "none"
    with tempfile.TemporaryDirectory() as root:
        try:
            directory, model = save_checkpoint(
                Path(root), architecture, is_tied, adapter_name, vocabulary_size, save_embedding_layers=saves_embeddings
            )
            unchanged_outputs = compute_expected(model, token_ids, positions)
            with variations.MODEL_CHANGES[change](unwrap_adapter(model)):
                changed_outputs = compute_expected(model, token_ids, positions)
        except Exception as error:
            event(f"transformers or peft cannot run it: {type(error).__name__}")
            reject()
        options = {"tokenizer": tokenizer} if is_in_memory else {"device": "cpu"}
        with variations.TORCH_STATES[torch_state]():
            study = graphicl.load(
                model if is_in_memory else directory, profile="smoke", store=Path(root, "store"), **options
            )

        def check_outputs(expected):
            """Assert that the study's outputs equal `expected`, both unedited and after adding a zero vector."""
            prompts = variations.INPUT_FORMS[input_form](tokenizer, texts)
            with variations.TORCH_STATES[torch_state]():
                actual = study.outputs(prompts, positions=positions)
                unedited = study.edited(texts, [Add(0, np.zeros(SIZES["hidden_size"]), 1)], positions=positions)[:, 0]
            np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)
            np.testing.assert_allclose(unedited, expected, atol=2e-4, rtol=0)

        if change != "none":
            with variations.MODEL_CHANGES[change](unwrap_adapter(model)):
                check_outputs(changed_outputs)
        check_outputs(unchanged_outputs)

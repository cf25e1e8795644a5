"""Plain transformers forward passes, which share no code with the engines that are tested against them."""

import numpy as np
import peft
import torch
import transformers

from graphicl.edits import Replace, Sweep
from graphicl.measuring import Prompt
from tests.helpers import variations
from tests.helpers.models import SIZES, WINDOW, build_tiny_model

LENGTH = 6 * WINDOW  # Longer than the sliding windows, and than one chunk of queries.
TOKENS = np.arange(3, 60)
PROMPTS = [Prompt(ids) for ids in np.random.default_rng(0).integers(3, 40, (2, LENGTH))]
_BLOCK_LIST_NAMES = ("model.layers", "transformer.h", "gpt_neox.layers", "model.language_model.layers")


@torch.no_grad()
def compute_expected(model, token_ids, positions=(-1,)):
    """Return [prompt, position, token] log-probabilities from one plain forward pass for each prompt."""
    logits = [model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, list(positions)] for ids in token_ids]
    return torch.stack(logits).log_softmax(-1).numpy()


def load_stock_model(directory, vocabulary_size):
    attention = "eager" if "gemma2" in (directory / "config.json").read_text() else None  # SDPA has no soft cap.
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, attn_implementation=attention)
    if vocabulary_size != model.config.vocab_size:
        model.resize_token_embeddings(vocabulary_size)
    return model


def save_checkpoint(root, architecture, is_tied, adapter_name, vocabulary_size=SIZES["vocab_size"], **save_options):
    """Return a checkpoint's directory, and the model that transformers and peft load from it."""
    build_tiny_model(architecture, tie_word_embeddings=is_tied).save_pretrained(root / "base")
    variations.build_chat_tokenizer().save_pretrained(root / "base")
    if adapter_name is None:
        return root / "base", load_stock_model(root / "base", SIZES["vocab_size"])
    trained_model = variations.add_adapter(load_stock_model(root / "base", vocabulary_size), adapter_name)
    trained_model.save_pretrained(root / "adapter", **save_options)
    base_model = load_stock_model(root / "base", vocabulary_size)
    return root / "adapter", peft.PeftModel.from_pretrained(base_model, root / "adapter").eval()


def load_eager_model(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def compute_stock_logits(model, prompts, block=None, state=None):
    """Return [prompt, position, vocabulary] logits. If `block` is given, `state` replaces its last output position."""

    def replace_last_state(module, inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        hidden[:, -1] = torch.tensor(state)

    modules = dict(model.named_modules())
    block_names = [f"{list_name}.{block}" for list_name in _BLOCK_LIST_NAMES]
    handles = [modules[name].register_forward_hook(replace_last_state) for name in block_names if name in modules]
    assert len(handles) == (0 if block is None else 1)
    logits = model(torch.tensor(np.stack([prompt.ids for prompt in prompts])), use_cache=False).logits
    for handle in handles:
        handle.remove()
    return logits


def get_last_states(cache, block):
    """Return the [prompt, width] numpy states of `block` at the last of the positions of `cache`."""
    return cache.get_states(block)[:, -1].cpu().numpy()


def build_edits(cache, blocks):
    """Return a sweep of two edits per block: a patch with the other prompt's state, and steering away from it."""
    edits = []
    for block in blocks:
        states = get_last_states(cache, block)
        edits.append(Sweep(Replace(block, np.stack([states[::-1], 3 * states - 2 * states[::-1]], axis=1))))
    return edits


def compute_edited_logits(cache, edits, tokens):
    """Return the engine's [prompt, edit, token] logits at the last position, as a numpy array."""
    return cache.edited(edits, tokens, normalize=False)[:, :, 0].cpu().numpy()


def compute_outputs_and_gradient(cache, block, tokens):
    """Return the log-probabilities under `build_edits` of `block`, and the gradient of the probabilities' sum."""
    outputs, backpropagate = cache.differentiate(*build_edits(cache, [block]), tokens)
    return outputs.cpu().numpy(), backpropagate(outputs.exp()).cpu().numpy()


def compute_expected_logits(model, prompts, edits, tokens):
    """Return the [prompt, edit, token] logits at the last position, from one hooked forward pass for each edit."""
    logits = [
        compute_stock_logits(model, prompts, sweep.edit.block, state)[:, -1, tokens]
        for sweep in edits
        for state in sweep.edit.state.swapaxes(0, 1)
    ]
    return torch.stack(logits, dim=1).numpy()

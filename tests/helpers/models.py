"""Random-weight models of many architectures, with a word-level tokenizer built in memory."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from graphicl.papers.nouns import SPARE_NOUNS
from graphicl.profile import load_profile

WINDOW = 24
SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
ALTERNATING_ATTENTION = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
}
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2},
    "qwen3": {"head_dim": 16},
    "gemma2": {
        **ALTERNATING_ATTENTION,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 4,
    },
    "gemma3_text": {**ALTERNATING_ATTENTION, "query_pre_attn_scalar": 4},
    "phi3": {"sliding_window": WINDOW},
    "olmo2": {},
    "granite": {
        "logits_scaling": 4.0,
        "attention_multiplier": 0.5,
        "residual_multiplier": 0.5,
        "embedding_multiplier": 3.0,
    },
    "cohere": {"logit_scale": 0.25},
    "gpt2": {"num_key_value_heads": 4},
    "gpt_neox": {"num_key_value_heads": 4},
    "mixtral": {"num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "gpt_oss": {**ALTERNATING_ATTENTION, "num_local_experts": 4, "num_experts_per_tok": 2},
    "bloom": {},
}


def build_word_tokenizer(without=(), bos=True, extra=()):
    """Return a word-level tokenizer of the paper's words and `extra`, less `without`, with a BOS token if `bos`."""
    word_lists = load_profile("paper").words
    words = dict.fromkeys(
        ["<unk>", "<s>", "the", *word_lists.grid, *word_lists.disjoint, *word_lists.overlap, *SPARE_NOUNS, *extra]
    )
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(words) if word not in without}, "<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>" if bos else None
    )


def build_tiny_model(architecture, seed=0, **overrides):
    """Return a small random-weight model in eval mode. `overrides` replace config values, except for gemma3."""
    torch.manual_seed(seed)
    if architecture == "gemma3":
        vision_config = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 4,
            "num_attention_heads": 2,
            "image_size": 28,
            "patch_size": 14,
        }
        config = transformers.Gemma3Config(
            text_config=SIZES | ARCHITECTURES["gemma3_text"], vision_config=vision_config, mm_tokens_per_image=4
        )
    else:
        config = transformers.AutoConfig.for_model(architecture, **SIZES | ARCHITECTURES[architecture] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # At the default initialisation scale attention is nearly uniform, which would hide attention bugs.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(0, 0.25)
    return model.eval()


def save_tiny_model(architecture, directory, tokenizer=None, dtype=torch.float32, **options):
    """Save a small random-weight model and a tokenizer to `directory`, and return `directory`."""
    build_tiny_model(architecture, **options).to(dtype).save_pretrained(directory)
    (tokenizer or build_word_tokenizer()).save_pretrained(directory)
    return directory

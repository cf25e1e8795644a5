"""Compares the engines with hooked stock passes, on a tiny random model of each causal LM type in transformers.

`make architectures` checks every type and writes docs/architectures.md. The unit tests check a sample.
"""

import copy
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import graphicl
from graphicl.edits import Add, Replace
from graphicl.errors import NotApplicable, SetupError
from graphicl.measuring import Prompt
from graphicl.models.loading.weights import get_model_loader
from graphicl.models.runtime.hooked_model import find_blocks
from graphicl.models.variants import HookPoint
from tests.helpers.hooked_passes import run_hooked_pass
from tests.helpers.models import build_word_tokenizer

# Includes the multimodal wrappers of some widely used models.
MODEL_TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "qwen3_vl", "kimi_k25", "mistral3", "mistral4"})
LENGTH = 60
BLOCK_COUNT = 4
TOLERANCE = 1e-4
# transformers' Nemotron-H clamps its time step in a full pass, but not in a one-token step from its cache.
TOLERANCE_BY_MODEL_TYPE = {"nemotron_h": 1e-3}
SITES = ("residual", "attention", "mlp", "head")
PROMPTS = [np.random.default_rng(length).integers(3, 40, length).tolist() for length in (LENGTH, LENGTH - 13)]
POSITIONS = [[41, LENGTH - 1], [30, 12]]  # [prompt, position] Each is edited alone.
TOKENS = np.arange(3, 60)
_MAX_PARAMETER_COUNT = 4e7
# The paths of the sites' modules in a block. graphicl matches class names instead, so the two check each other.
_ATTENTION_PATHS = (
    "self_attn attn attention self_attention multi_head_attention temporal_block shared_transf.self_attn "
    "shared_transformer.self_attn"
)
_MLP_PATHS = (
    "mlp feed_forward ffn fc2 mlp_block block_sparse_moe shared_mlp experts shared_transf.feed_forward "
    "shared_transformer.feed_forward"
)
_OUTPUT_PROJECTION_PATHS = "o_proj out_proj c_proj dense Wo output.dense attention.out_proj"  # In the attention.
# A tiny size -> the config fields that are set to it.
_FIELDS_BY_SIZE = {
    1: "n_group topk_group n_groups mamba_n_groups n_shared_experts num_shared_experts first_k_dense_replace "
    "num_dense_layers o_groups num_expert_group",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads "
    "index_n_heads swa_num_key_value_heads num_query_groups zero_expert_num num_experts_per_token",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads "
    "swa_num_attention_heads laurel_rank num_hidden_layers n_layer n_layers num_layers decoder_layers "
    "encoder_layers num_blocks depth num_decoder_layers",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_n_heads "
    "mamba_num_heads n_mamba_heads hidden_size_per_layer_input time_step_rank mamba_dt_rank",
    16: "head_dim v_head_dim qk_head_dim kv_lora_rank q_lora_rank o_lora_rank linear_key_head_dim "
    "linear_value_head_dim linear_head_dim index_head_dim mamba_d_head mamba_head_dim chunk_size mamba_chunk_size "
    "swa_head_dim global_head_dim kv_channels d_head dim_head attention_head_dim",
    24: "sliding_window attention_chunk_size window_size attention_window_size",
    48: "intermediate_size moe_intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim "
    "encoder_ffn_dim shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "dense_intermediate_size dim_ff moe_shared_expert_intermediate_size expert_ffn_hidden_size d_inner "
    "prefix_dense_intermediate_size",
    64: "hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size embedding_dim out_hidden_size input_embedding_size output_embedding_size",
    128: "mamba_d_ssm",
    256: "vocab_size vocab_size_per_layer_input max_position_embeddings",
}
_TINY_SIZES = {name: size for size, names in _FIELDS_BY_SIZE.items() for name in names.split()}
_COMMON_OVERRIDES = {
    "is_decoder": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
    "decoder_start_token_id": 1,
}
_HYBRID_LAYERS = {"layer_types": ["linear_attention", "full_attention"] * 2}
# For model types whose config the sizes above would make inconsistent, or strip of its distinguishing feature.
_OVERRIDES_BY_MODEL_TYPE = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gemma4": {"num_kv_shared_layers": 2},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma3n": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID_LAYERS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mistral4": {"head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "xmod": {"default_language": "en_XX"},
    "reformer": {"axial_pos_embds": False},
    "bailing_hybrid": {"layer_group_size": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "nemotron": {"num_key_value_heads": 2},
    **{model_type: {"head_dim": 16} for model_type in ("ministral", "hunyuan_v1_dense", "hunyuan_v1_moe")},
}


def _build_tiny_config_arguments(config, text_overrides):
    """Return the arguments that make `config` tiny, with `text_overrides` applied to its text config.

    A list with one value per block is shortened by cycling through its distinct values.
    """
    defaults = config.to_dict()
    layer_count = getattr(config, "num_hidden_layers", None)
    arguments = {
        name: size for name, size in _TINY_SIZES.items() if isinstance(defaults.get(name), int) and defaults[name] > 0
    }
    arguments |= {name: value for name, value in _COMMON_OVERRIDES.items() if name in defaults}
    if "kv_lora_rank" in arguments:
        latent_attention_sizes = {"num_key_value_heads": 4, "head_dim": 8}
        arguments |= {name: size for name, size in latent_attention_sizes.items() if name in defaults}
    for name, values in defaults.items():
        if isinstance(values, list) and len(values) == layer_count:
            distinct_values = list(dict.fromkeys(values))
            arguments[name] = [
                _TINY_SIZES.get(name, distinct_values[block % len(distinct_values)]) for block in range(BLOCK_COUNT)
            ]
    for name in config.sub_configs:
        sub_config = getattr(config, name, None)
        if sub_config is not None:
            sub_overrides = text_overrides if sub_config is config.get_text_config() else {}
            sub_arguments = _build_tiny_config_arguments(sub_config, sub_overrides)
            arguments[name] = {"model_type": sub_config.model_type} | sub_arguments
    if config is config.get_text_config():
        arguments |= text_overrides
    return arguments


def build_tiny_architecture(model_type, **overrides):
    """Return a tiny model of `model_type` with random weights. Raise if its config yields none that runs."""
    default_config = transformers.AutoConfig.for_model(model_type)
    config_class = type(default_config)
    arguments = _build_tiny_config_arguments(default_config, _OVERRIDES_BY_MODEL_TYPE.get(model_type, {}) | overrides)
    settable_arguments = {
        name: value for name, value in arguments.items() if not isinstance(getattr(config_class, name, None), property)
    }
    config = config_class(**copy.deepcopy(settable_arguments))
    with torch.device("meta"):
        parameter_count = get_model_loader(config).from_config(copy.deepcopy(config)).num_parameters()
    if parameter_count > _MAX_PARAMETER_COUNT and not overrides:
        raise ValueError(f"the reduced config still has {parameter_count:,} parameters")
    torch.manual_seed(0)
    model = get_model_loader(config).from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    # At the default scale attention is nearly uniform, so an incorrect implementation would pass.
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
    assert model(input_ids=torch.arange(3, 3 + LENGTH)[None], use_cache=False).logits.isfinite().all()
    return model


@dataclass(frozen=True)
class ArchitectureResult:
    model_type: str
    engine: str  # The selected engine's name, "refused" or "not built".
    remarks: str = ""  # The engine's limitations, or the error message.
    refused_sites: tuple[str, ...] = ()  # Those that raise NotApplicable in every block, with "pattern" for patterns.
    max_error: float = 0

    @property
    def is_accurate(self):
        """Whether `max_error` is within the model type's tolerance. It is False for NaN."""
        return self.max_error <= TOLERANCE_BY_MODEL_TYPE.get(self.model_type, TOLERANCE)


def find_site_module(model, block, site):
    """Return the module whose output is the site's activation, or for "head" whose input is.

    Raises:
        AssertionError: If `block` has no such module, or several, as when its MLP is the sum of two modules.
    """
    modules = dict(find_blocks(model)[block].named_modules())
    paths = {"residual": [""], "attention": _ATTENTION_PATHS.split(), "mlp": _MLP_PATHS.split()}
    if "mixer.conv1d" not in modules:  # Nemotron-H's one sublayer is a convolutional Mamba, an attention or an MLP.
        paths["attention" if "mixer.o_proj" in modules else "mlp"].append("mixer")
    paths["head"] = [f"{path}.{name}" for path in paths["attention"] for name in _OUTPUT_PROJECTION_PATHS.split()]
    matches = [path for path in paths[site] if path in modules]
    assert len(matches) == 1, f"{type(model).__name__} has the modules {matches} for the site '{site}' of block {block}"
    return modules[matches[0]]


def _compute_error(actual, expected):
    """Return the largest absolute error, divided by the standard deviation of `expected` if that exceeds 1."""
    assert actual.shape == expected.shape, f"the shape is {actual.shape}, and {expected.shape} is expected"
    return float(np.abs(actual - expected).max() / max(expected.std(), 1))


def _list_accepted_blocks(block_count, read_block):
    """Return the blocks for which `read_block(block)` does not raise NotApplicable."""
    blocks = []
    for block in range(block_count):
        with suppress(NotApplicable):
            read_block(block)
            blocks.append(block)
    return blocks


def _read_states(study, blocks, site):
    """Return the [prompt, position, ...] activations at `POSITIONS` for each of `blocks`, whose widths may differ."""
    return [study.states(PROMPTS, block, POSITIONS, site=site)[:, 0] for block in blocks]


def _build_edits(site, blocks, states):
    """Return patches with the other prompt's states, and steering away from those, at `POSITIONS`.

    The residual stream gets both at each of `blocks`. Another site gets a patch at the first and steering at the last.
    For "head", that patch is of a single head.

    Args:
        site: The site to edit.
        blocks: The blocks that have `site`.
        states: The result of `_read_states` for `blocks`.
    """
    edits = []
    for block, block_states in zip(blocks, states, strict=True):
        head = block_states.shape[2] - 2 if site == "head" and block == blocks[0] else None
        own_states = block_states if head is None else block_states[:, :, head]
        patch = Replace(block, own_states[::-1], POSITIONS, site, head)
        steering = Add(block, own_states - own_states[::-1], POSITIONS, site, head, strength=2)
        if site == "residual" or block == blocks[0]:
            edits.append(patch)
        if site == "residual" or block == blocks[-1]:
            edits.append(steering)
    return edits


def _select_position(edit, index):
    """Return the part of `edit` at the position `index` of each prompt's `POSITIONS`."""
    field = "state" if isinstance(edit, Replace) else "vector"
    positions = [[prompt_positions[index]] for prompt_positions in POSITIONS]
    return replace(edit, position=positions, **{field: getattr(edit, field)[:, [index]]})


def compute_site_error(study, model, site, blocks, head_count):
    """Return the largest error of the activations at `site`, and of edits that are read in place and at the end."""
    run_pass = partial(run_hooked_pass, model, find_module=find_site_module, head_count=head_count)
    points = [(block, site) for block in blocks]
    states = _read_states(study, blocks, site)
    edits = _build_edits(site, blocks, states)
    single_edits = [_select_position(edit, index) for edit in edits for index in range(len(POSITIONS[0]))]
    own_outputs = study.edited(PROMPTS, edits, TOKENS, "own").reshape(len(PROMPTS), len(single_edits), -1)
    last_outputs = study.edited(PROMPTS, single_edits, TOKENS)[:, :, 0]
    errors = []
    for index, (ids, positions) in enumerate(zip(PROMPTS, POSITIONS, strict=True)):
        for block_states, expected_states in zip(states, run_pass(ids, recorded=points)[1], strict=True):
            errors.append(_compute_error(block_states[index].reshape(len(positions), -1), expected_states[positions]))
        expected = np.array(
            [run_pass(ids, [edit], index)[0][[*edit.position[index], -1]][:, TOKENS] for edit in single_edits]
        )
        errors.append(_compute_error(np.stack([own_outputs[index], last_outputs[index]], axis=1), expected))
    return float(np.max(errors))


def compute_projection_error(study, model, blocks):
    """Return the largest difference between the site "attention" and the output projection of the site "head"."""
    projected = [
        find_site_module(model, block, "head")(torch.tensor(states).flatten(-2))
        for block, states in zip(blocks, _read_states(study, blocks, "head"), strict=True)
    ]
    return _compute_error(np.stack(_read_states(study, blocks, "attention")), np.stack(projected))


def _read_own_patterns(model, ids):
    """Return the [head, query, key] weights that `model` returns, for each layer that has one key for each token."""
    output = model(input_ids=torch.tensor([ids]), use_cache=False, output_attentions=True)
    weights = getattr(output, "attentions", None) or ()
    return [layer[0].numpy() for layer in weights if getattr(layer, "shape", ())[2:] == (len(ids), len(ids))]


def compute_pattern_error(model_type, study, blocks, own_patterns):
    """Return the largest error of the attention patterns of `blocks`, given each prompt's `own_patterns`."""
    patterns = study.attention(PROMPTS, blocks, "all")
    if model_type in ("granite_swa", "granitemoe_swa"):  # They return their weights before the sink's share is removed.
        patterns /= patterns.sum(axis=-1, keepdims=True)
    errors = [
        _compute_error(pattern[:, :, : len(ids), : len(ids)], np.array(expected))
        for pattern, ids, expected in zip(patterns, PROMPTS, own_patterns, strict=True)
    ]
    return float(np.max(errors))


def check_sites(model_type, study, model):
    """Return the result for a `study` of `model`, from every site that it accepts. `model` is left eager."""
    list_blocks = partial(_list_accepted_blocks, study.model.blocks)
    blocks = {site: list_blocks(partial(study.states, PROMPTS[0][:8], site=site)) for site in SITES}
    blocks["pattern"] = list_blocks(partial(study.attention, PROMPTS[0][:8]))
    head_count = len(study.list_heads()) // len(blocks["head"]) if blocks["head"] else None
    errors = [compute_site_error(study, model, site, blocks[site], head_count) for site in SITES if blocks[site]]
    if blocks["head"] and blocks["attention"]:
        errors.append(compute_projection_error(study, model, blocks["head"]))

    engine = study.runner.loaded_engine
    remarks = [f"full passes for {_describe_operation(name)}" for name in sorted(engine.full_pass_operations)]
    if engine.name != "full-passes":
        cache = engine.cache([Prompt(np.array(PROMPTS[0]))], [HookPoint(0)], np.array(POSITIONS[:1]))
        assert cache.context is not None, f"{model_type} has the engine '{engine.name}', but runs only full passes"
    if engine.no_gradients_reason:
        remarks.append("no gradients")
    if blocks["head"] or blocks["pattern"]:
        model.set_attn_implementation("eager")
        own_patterns = [_read_own_patterns(model, ids) for ids in PROMPTS]
        if blocks["head"]:
            head_counts = {len(layer) for layer in own_patterns[0]}
            head_counts = head_counts or {model.config.get_text_config().num_attention_heads}
            assert head_counts == {head_count}, f"{model_type} has {head_counts} heads, and graphicl finds {head_count}"
        if blocks["pattern"] and own_patterns[0]:
            errors.append(compute_pattern_error(model_type, study, blocks["pattern"], own_patterns))
        elif blocks["pattern"]:
            remarks.append("patterns not compared")
    refused_sites = tuple(site for site, site_blocks in blocks.items() if not site_blocks)
    return ArchitectureResult(model_type, engine.name, ", ".join(remarks), refused_sites, float(np.max(errors)))


def _describe_operation(name):
    """Return the page's text for an entry of an engine's `full_pass_operations`."""
    return f"the site `{name}`" if name in SITES else name


def check_architecture(model_type):
    """Build and load a tiny model of `model_type`, and return which engine and sites it gets, and their error."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        try:
            tiny_model = build_tiny_architecture(model_type)
            tiny_model.save_pretrained(directory)
            model = type(tiny_model).from_pretrained(directory, dtype=torch.float32).requires_grad_(False)
        except Exception as error:
            return ArchitectureResult(model_type, "not built", f"{type(error).__name__}: {error}")
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")
        build_word_tokenizer().save_pretrained(directory)
        sizes = {"length": LENGTH, "window": 8, "pairs": 2}
        profile = {"extends": "smoke", "patching": sizes, "steering": sizes | {"alphas": [0, 5]}}
        try:
            study = graphicl.load(directory, profile=profile, device="cpu", store=f"{directory}/store")
            study.model.get_size()
            study.steering()
            study.patching()
        except SetupError as error:
            return ArchitectureResult(model_type, "refused", str(error).replace(directory, model_type))
        return check_sites(model_type, study, model)


def _summarize_remarks(result):
    """Return the table's remarks for `result`. For a refusal, that is the first clause after the model's name."""
    if result.engine == "not built":
        return ""
    if result.engine != "refused":
        return result.remarks
    reason = result.remarks.partition(" ")[2]
    for separator in (",", " (", ":"):
        reason = reason.partition(separator)[0]
    return reason


def _format_page(results):
    """Return the Markdown of docs/architectures.md."""
    groups = {}  # (engine, refused sites, remarks) -> model types.
    for result in results:
        refused_sites = ", ".join(f"`{site}`" for site in result.refused_sites)
        groups.setdefault((result.engine, refused_sites, _summarize_remarks(result)), []).append(result.model_type)
    engine_order = ["replay", "cache", "full-passes", "refused", "not built"]
    rows = [
        f"| {' | '.join(group)} | {', '.join(groups[group])} |"
        for group in sorted(groups, key=lambda group: (engine_order.index(group[0]), *group[1:]))
    ]
    engine_counts = Counter(result.engine for result in results)
    count_summary = ", ".join(f"{engine}: {engine_counts[engine]}" for engine in engine_order)
    max_errors = {result.model_type: result.max_error for result in results}
    nemotron_error = max_errors.pop("nemotron_h")
    return "\n".join(
        [
            "# Architectures\n\n<!-- Written by `make architectures`. -->\n",
            f"Each causal language model of transformers {transformers.__version__} was built tiny, with random",
            "weights. Its activations, patches and steering at every site, at several blocks and positions of",
            "two prompts of unequal length, were compared with forward hooks on stock passes. Each edit was read in",
            "place and at the prompt's end. Its attention patterns were compared with those that the model returns.",
            f"The largest error in a log-probability, activation or weight was {max(max_errors.values()):.0e},",
            f"except in nemotron_h ({nemotron_error:.0e}), whose time step transformers clamps only in a full pass.",
            f"{count_summary.capitalize()}.\n",
            "A refused site raises `NotApplicable` in every block, and `pattern` stands for `study.attention`. A",
            "hybrid has `attention`, `head` and `pattern` only in its attention blocks. Without `head` or",
            '`pattern` the `circuits` claims do not apply, and with "no gradients" the pullback does not.',
            '"Not built" means that no tiny model that runs and saves could be made of the config, so it is untested.',
            "Every model is [checked again when it loads](models.md#engines).\n",
            "| Engine | Refused sites | Remarks | Model types |\n|---|---|---|---|",
            *rows,
            "",
        ]
    )


def main(*model_types):
    """Check `model_types`, or check every type and write the page. Return True on failure, as the exit status."""
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(check_architecture, model_types or MODEL_TYPES))
    for result in results:
        if result.engine in ("not built", "refused") or not result.is_accurate:
            print(result.model_type, result.engine, f"{result.max_error:.1e}", result.remarks[:150].replace("\n", " "))
    if not model_types:
        (Path(__file__).parent.parent / "docs/architectures.md").write_text(_format_page(results), encoding="utf-8")
    engine_counts = Counter(result.engine for result in results)
    print(dict(engine_counts))
    is_accurate = all(result.is_accurate for result in results)
    is_mostly_fast = engine_counts["replay"] + engine_counts["cache"] >= 9 * engine_counts["full-passes"]
    return not (is_accurate and is_mostly_fast)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

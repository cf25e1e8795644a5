"""Selects the fastest engine for a loaded model whose outputs match the model's unmodified forward pass."""

from functools import partial
from typing import Any

from graphicl.errors import SetupError, get_first_line, is_out_of_memory
from graphicl.models.engines.full_passes import GRADIENTS, SUFFIX_EDITS, FullPassEngine
from graphicl.models.engines.kv_cache import KVCacheEngine
from graphicl.models.engines.replay import ReplayEngine
from graphicl.models.engines.sites import INNER_SITES, validate_sites
from graphicl.models.engines.validation import SHORT_LENGTH, AttentionLayer, EngineValidator, run_check
from graphicl.models.info import READ_ONLY
from graphicl.models.protocol import Engine, SiteInfo
from graphicl.models.runtime import attention, kernels, mixed_precision
from graphicl.models.runtime.hooked_model import HookedModel, LogitsMode

# An engine to validate, and the attention implementation that it runs with. None is the model's own.
_Candidate = tuple[FullPassEngine, str | None]


def start_engine(model: Any, tokenizer: Any, engine: str, length: int, is_in_memory: bool = False) -> Engine:
    """Return the fastest engine for `model` that passes validation.

    Args:
        model: A transformers model, or peft's wrapper around one.
        tokenizer: Its tokenizer, for TransformerLens.
        engine: The name of the fastest engine to try.
        length: The longest prompt's length in tokens, or READ_ONLY.
        is_in_memory: Whether the caller owns the model. It may then hold the caller's code, and is never copied.

    Raises:
        SetupError: If `model` is not a supported causal language model, or cannot run a prompt of `length` tokens.
    """
    network = HookedModel(model)
    try:
        validator = EngineValidator(network, length or SHORT_LENGTH)
        if engine == "transformer-lens":
            return _start_transformer_lens(network, validator, tokenizer)
        _configure_logits_mode(network, validator)
        if length == READ_ONLY:
            loaded_engine = FullPassEngine(network)
            loaded_engine.no_gradients_reason = "they were not validated"
        else:
            loaded_engine = _start_validated(network, validator, engine, is_in_memory)
        loaded_engine.validate_sites = partial(validate_sites, model, network)
        return loaded_engine
    except SetupError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise SetupError(
                f"One prompt of {length} tokens does not fit in memory with the model. Free memory on the device, or "
                "shorten the profile's lengths."
            ) from error
        if is_in_memory:
            return _start_unvalidated(model, error)
        raise SetupError(
            f"{type(network.model).__name__} does not run as a language model on token ids alone "
            f"({get_first_line(error)}). Choose another model, or upgrade transformers."
        ) from error


def _start_transformer_lens(network: HookedModel, validator: EngineValidator, tokenizer: Any) -> Engine:
    """Return full passes on TransformerLens, or raise SetupError if it does not reproduce the model's logits."""
    from graphicl.models.engines.transformer_lens import TransformerLensBackend

    model_name = type(network.model).__name__
    if network.stream_axis is not None:
        raise SetupError(
            f"{model_name} has several residual streams, which --engine=transformer-lens does not support. "
            "Omit --engine."
        )
    has_plain_head = LogitsMode.FLOAT32 in network.candidate_logits_modes  # Read before the bridge modifies the head.
    backend = TransformerLensBackend(network.model, tokenizer)
    failure = run_check(partial(validator.check_logits, backend)) if has_plain_head else "its head has an adapter"
    if failure:
        raise SetupError(f"TransformerLens does not reproduce this {model_name}: {failure}. Omit --engine.")
    engine = FullPassEngine(backend, "transformer-lens")
    reason = "--engine=transformer-lens reaches only the residual stream"
    engine.validate_sites = lambda _: SiteInfo(refusals=dict.fromkeys(INNER_SITES, reason))
    return engine


def _start_unvalidated(model: Any, error: Exception) -> Engine:
    """Return full passes for a model whose own pass raised `error` on a validation prompt.

    A hook may be written for the shape of the caller's prompts. If it fails on those too, the caller gets its error.
    """
    reason = f"the model's own pass raised {type(error).__name__} on a validation prompt ({get_first_line(error)})"
    engine = FullPassEngine(HookedModel(model), "full-passes", fallback=reason)
    engine.no_gradients_reason = f"they cannot be validated, as {reason}"
    refusals = dict.fromkeys(INNER_SITES, reason)
    engine.validate_sites = lambda _: SiteInfo(refusals=refusals)
    return engine


def _start_validated(
    network: HookedModel, validator: EngineValidator, requested_engine: str, is_in_memory: bool
) -> FullPassEngine:
    """Return the fastest valid engine, with its notes. An operation that fails validation falls back on its own."""
    is_fast_engine_requested = requested_engine != "full-passes"
    validator.record_reference_edits(include_long_prompt=is_fast_engine_requested)
    gradient_failure = run_check(validator.check_gradient_flow)
    if is_fast_engine_requested:
        if run_check(partial(_install_fast_kernels, network, validator, can_copy_weights=not is_in_memory)):
            network.forwards = {}
        engine = _select_fastest_engine(network, validator, requested_engine, is_in_memory)
    else:
        engine = FullPassEngine(network)
    if gradient_failure:
        engine.no_gradients_reason = f"this model has none that are right: {gradient_failure}"
    else:
        _configure_gradients(engine, network, validator)
    engine.can_truncate = not (is_in_memory or network.has_length_dependent_rope)
    if engine.can_truncate and run_check(partial(validator.check_padding, engine)):
        engine.can_truncate = False
    engine.notes += [f"Full forward passes were used for {name}" for name in sorted(engine.full_pass_operations)]
    if network.logits_mode is not LogitsMode.FLOAT32:
        engine.notes.append(f"The logits are made {network.logits_mode.value}")
    if network.stream_axis is not None:
        engine.notes.append("A state is all of the model's residual streams, side by side")
    return engine


def _configure_logits_mode(network: HookedModel, validator: EngineValidator) -> None:
    """Set `network.logits_mode` to the first candidate that passes validation."""
    for mode in network.candidate_logits_modes:
        network.logits_mode = mode
        if mode is LogitsMode.UNMODIFIED or not run_check(validator.check_logits):
            return


def _configure_gradients(engine: FullPassEngine, network: HookedModel, validator: EngineValidator) -> None:
    """Compute gradients with float32 activations and on the engine's fast path, where each passes validation."""
    check_gradients = partial(validator.check_gradients, engine)
    if network.model.dtype.itemsize <= 2:
        network.gradient_forwards = mixed_precision.build_float32_forwards(network.model)
        if not run_check(check_gradients):
            return
        network.gradient_forwards = {}
        engine.notes.append(
            "The pullback is optimised in half precision, whose rounding can stop it short. Quote it from a run with "
            "--dtype=float32"
        )
    if engine.name != "full-passes" and run_check(check_gradients):
        engine.full_pass_operations.add(GRADIENTS)


def _install_fast_kernels(network: HookedModel, validator: EngineValidator, can_copy_weights: bool) -> None:
    """Install fused kernels and, if `can_copy_weights`, prepacked projections on `network`. Then check its logits."""
    network.forwards = kernels.build_fused_norms(network.model) | kernels.build_fused_activations(network.model)
    if can_copy_weights:
        network.forwards |= kernels.build_packed_forwards(network.blocks)
    if network.forwards:
        validator.check_logits()


def _select_fastest_engine(
    network: HookedModel, validator: EngineValidator, requested_engine: str, is_in_memory: bool
) -> FullPassEngine:
    """Return the first candidate whose edits are valid, or else full passes, and set `network.attention` for it."""
    network.attention = attention.IMPLEMENTATION_NAME
    layers, replay_failure = _probe_attention(network, validator)
    failures: dict[str, str] = {}  # By engine name.
    candidates: list[_Candidate] = []
    if requested_engine == "replay":
        if replay_failure:
            failures["replay"] = replay_failure
        else:
            candidates += [
                (ReplayEngine(network, can_skip), attention.IMPLEMENTATION_NAME) for can_skip in (True, False)
            ]
    if not network.has_length_dependent_rope:
        attention_names = [attention.IMPLEMENTATION_NAME, None] if layers else [None]
        for attention_name in attention_names:
            candidates += [(KVCacheEngine(network, can_resume), attention_name) for can_resume in (True, False)]
    elif not candidates:
        failures["cache"] = "its rotary frequencies depend on the prompt's length"

    for engine, attention_name in candidates:
        network.attention = attention_name
        if failure := run_check(partial(_validate_edits, engine, validator, is_in_memory)):
            failures[engine.name] = failure
        else:
            break
    else:
        network.attention = None
        engine = FullPassEngine(network)
    failures.pop(engine.name, None)  # Another variant of the selected engine may have failed.
    reasons = [f"{name} does not suit this model: {reason}" for name, reason in failures.items()]
    engine.fallback = "; ".join(reasons) or None
    return engine


def _probe_attention(network: HookedModel, validator: EngineValidator) -> tuple[list[AttentionLayer], str | None]:
    """Return the layers that run correctly on graphicl's attention, and why replay is unsupported, if it is."""
    layers: list[AttentionLayer] = []
    failure = run_check(validator.check_logits) or run_check(lambda: layers.extend(validator.list_attention_layers()))
    if not failure and [layer.block for layer in layers] != list(range(len(network.blocks))):
        failure = "not every block is one attention layer that transformers lets be replaced"
    return layers, failure


def _validate_edits(engine: FullPassEngine, validator: EngineValidator, is_in_memory: bool) -> None:
    """Raise if the row edits of `engine` are wrong. If only its suffix edits are, route those to full passes."""
    long_cache = validator.check_edits(engine)
    if run_check(partial(validator.check_suffix_edits, long_cache)):
        engine.full_pass_operations.add(SUFFIX_EDITS)
    if is_in_memory:
        validator.check_shifted_rows(engine)

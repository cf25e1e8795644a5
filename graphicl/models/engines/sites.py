"""Finds the sites inside a model's blocks, and validates them. A site that cannot be identified is refused."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from graphicl.models.engines.full_passes import FullPassEngine
from graphicl.models.engines.validation import SHORT_LENGTH, AttentionLayer, EngineValidator, run_check
from graphicl.models.protocol import SiteInfo, UsageCounters
from graphicl.models.runtime import attention
from graphicl.models.runtime.devices import prepare_forward_pass, to_numpy
from graphicl.models.runtime.hooked_model import HookedModel
from graphicl.models.runtime.torch_state import override_attribute
from graphicl.models.variants import HookPoint

INNER_SITES = ("attention", "mlp", "head", "pattern")  # The keys of `SiteInfo.blocks`.
# A sublayer is recognised by its class name. Linear attention has no heads or pattern, and does not count.
_ATTENTION_CLASS = re.compile(r"^(?!.*(Linear|Lightning|Delta)).*(Attention|MLA)")
_MLP_CLASS = re.compile(r"mlp|moe|feedforward|experts|ffn", re.IGNORECASE)
_MLP_NAMES = ("mlp", "ffn", "fc2")  # For an MLP of a generic class, or the second of two projections in the block.
_IGNORED_CLASS = re.compile(r"(Norm|Residual)$")
_OUTPUT_PROJECTION_NAME = re.compile(r"(^|\.)(o_proj|out_proj|c_proj|dense|wo)$", re.IGNORECASE)


def validate_sites(model: Any, network: HookedModel, engine: FullPassEngine) -> SiteInfo:
    """Set `network.site_modules`, and return which sites the model has.

    A site whose edits differ between `engine` and full passes is added to `engine.full_pass_operations`.

    Args:
        model: The model that `network` wraps. The reference passes run on it without any of the engine's overrides.
        network: The model as `engine` runs it.
        engine: The selected engine.
    """
    reference = HookedModel(model)
    validator = EngineValidator(reference, SHORT_LENGTH)
    ids = validator.upload_short_prompt()
    modules, refusals = _find_site_modules(reference, ids)
    reference.site_modules = network.site_modules = modules
    points_by_site = {site: [point for point in modules if point.site == site] for site in ("attention", "mlp", "head")}
    for site in ("attention", "mlp"):
        if points_by_site[site] and _includes_residual(reference, ids, points_by_site[site]):
            refusals[site] = "this model adds the residual stream inside that sublayer"

    layers = _list_attention_layers(reference, validator)
    head_counts = {layer.head_count for layer in layers} or {_get_configured_head_count(reference)}
    layer_blocks = [layer.block for layer in layers]
    if not layers and not points_by_site["head"]:
        refusals["head"] = refusals["pattern"] = "graphicl finds no attention heads in this model's blocks"
    elif len(head_counts) > 1 or not all(head_counts) or len(set(layer_blocks)) < len(layer_blocks):
        refusals["head"] = refusals["pattern"] = "this model's blocks do not each have one set of equally many heads"
    elif not layers:
        refusals["pattern"] = "this model's attention cannot be replaced by graphicl's"

    notes = []
    uncounted_engine = copy.copy(engine)  # The validation is not part of any experiment's cost.
    uncounted_engine.usage = UsageCounters()
    for site, points in points_by_site.items():
        if site in refusals or not points or type(engine) is FullPassEngine:
            continue
        if run_check(partial(validator.check_site_edits, uncounted_engine, sorted({points[0], points[-1]}))):
            engine.full_pass_operations.add(site)
            notes.append(f"Full forward passes were used for edits of the site '{site}'")
    blocks = {site: [point.block for point in points] for site, points in points_by_site.items()}
    blocks["pattern"] = layer_blocks
    accepted_blocks = {site: site_blocks for site, site_blocks in blocks.items() if site not in refusals}
    return SiteInfo(accepted_blocks, max(head_counts), refusals, notes)


def _iterate_candidates(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield (site, module) for each module of `block` whose name suggests that it is a site."""
    for name, child in block.named_children():
        class_name = type(child).__name__.removeprefix(_get_model_prefix(block))
        if _IGNORED_CLASS.search(class_name):
            continue
        if class_name.endswith("DecoderLayer"):  # As in Zamba, whose block holds a whole transformer layer.
            yield from _iterate_candidates(child)
        elif _ATTENTION_CLASS.search(class_name):
            yield "attention", child
            for path, module in child.named_modules():
                if _OUTPUT_PROJECTION_NAME.search(path):
                    yield "head", module
        elif name in _MLP_NAMES or _MLP_CLASS.search(class_name):
            yield "mlp", child


def _get_model_prefix(block: nn.Module) -> str:
    """Return the model's name at the start of its classes' names, which may itself contain "Moe" or "Linear"."""
    return re.sub(r"(Decoder|Attention|Mamba)*(Layer|Block)$", "", type(block).__name__)


@prepare_forward_pass()
def _find_site_modules(network: HookedModel, ids: Tensor) -> tuple[dict[HookPoint, nn.Module], dict[str, str]]:
    """Return the module of each hook point inside a block, and the reason for each site that is ambiguous.

    A hook point must have exactly one candidate that is called, once, with one activation for each of `ids`.
    """
    calls: dict[HookPoint, list[tuple[nn.Module, Any]]] = defaultdict(list)

    def record_call(point: HookPoint, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        values = inputs if point.site == "head" else output
        activation = values[0] if isinstance(values, tuple | list) and values else values
        calls[point].append((module, getattr(activation, "shape", ())[:-1]))

    with ExitStack() as stack:
        for index, block in enumerate(network.blocks):
            for site, module in _iterate_candidates(block):
                stack.enter_context(module.register_forward_hook(partial(record_call, HookPoint(index, site))))
        network.run_hooks(ids, {HookPoint(len(network.blocks) - 1): lambda hidden: hidden})
    modules = {}
    refusals = {}
    for point, ((module, shape), *other_calls) in calls.items():
        if other_calls or shape not in (ids.shape, ids.shape[1:]):
            refusals[point.site] = f"no single module of block {point.block} gives that activation"
        modules[point] = module
    return modules, refusals


@prepare_forward_pass()
def _includes_residual(network: HookedModel, ids: Tensor, points: Sequence[HookPoint]) -> bool:
    """Return whether zeroing the sublayers at `points` erases the tokens, so that their outputs include the input."""
    outputs = []

    def record_output(hidden: Tensor) -> Tensor:
        outputs.append(hidden.float())
        return hidden

    hooks: Mapping[HookPoint, Any] = dict.fromkeys(points, torch.zeros_like)
    network.run_hooks(ids, {**hooks, HookPoint(points[-1].block): record_output})
    states = to_numpy(outputs[0])
    return not abs(states - states[0]).max() > 1e-3 * abs(states).max()


def _list_attention_layers(network: HookedModel, validator: EngineValidator) -> list[AttentionLayer]:
    """Return the layers that run on graphicl's attention, or none if that changes the model's logits."""
    layers: list[AttentionLayer] = []
    with override_attribute(network, "attention", attention.IMPLEMENTATION_NAME):
        if not run_check(validator.check_logits):
            run_check(lambda: layers.extend(validator.list_attention_layers()))
    return layers


def _get_configured_head_count(network: HookedModel) -> int:
    """Return the number of attention heads in each block according to the config, or 0 if it gives none."""
    head_count = getattr(network.model.config.get_text_config(), "num_attention_heads", 0)
    return head_count if isinstance(head_count, int) else 0

"""Applies `graphicl.edits` with plain torch hooks, one prompt at a time. It shares no code with the engines."""

from contextlib import ExitStack

import numpy as np
import torch

from graphicl.edits import Add, Project, Replace

_BLOCK_LISTS = ("model.layers", "transformer.h", "gpt_neox.layers", "model.language_model.layers")
_MODULE_PATHS = {
    "residual": [""],
    "attention": [".self_attn", ".attn", ".attention"],
    "mlp": [".mlp", ".feed_forward"],
    "head": [".self_attn.o_proj", ".self_attn.out_proj", ".attn.c_proj", ".attention.dense", ".self_attention.dense"],
}


def find_site_module(model, block, site):
    """Return the module whose output is the site's activation, or for "head" whose input is. None if there is none."""
    modules = dict(model.named_modules())
    names = (f"{block_list}.{block}{path}" for block_list in _BLOCK_LISTS for path in _MODULE_PATHS[site])
    return next((modules[name] for name in names if name in modules), None)


def _select_indices(value, prompt_index, count):
    """Return one prompt's list of the indices that `value`, an edit's `position` or `head`, stands for."""
    if isinstance(value, str):
        return list(range(count))
    if isinstance(value, int):
        return [value]
    return value[prompt_index] if isinstance(value[0], list) else value


def _apply_edit(edit, prompt_index, head_count, activations):
    """Apply `edit` in place to one prompt's [position, width] `activations`."""
    has_head_axis = edit.site == "head" and edit.head is None
    for position_index, position in enumerate(_select_indices(edit.position, prompt_index, len(activations))):
        targets = [activations[position]]
        if edit.head is not None:
            heads = activations[position].view(head_count, -1)
            targets = [heads[head] for head in _select_indices(edit.head, prompt_index, head_count)]
        for target in targets:
            if isinstance(edit, Replace | Add):
                values = np.asarray(edit.state if isinstance(edit, Replace) else edit.vector)
                vector = torch.tensor(
                    values[(prompt_index, position_index)[: values.ndim - 1 - has_head_axis]]
                ).flatten()
                target.copy_(vector if isinstance(edit, Replace) else target + edit.strength * vector)
            elif isinstance(edit, Project):
                basis = torch.tensor(edit.basis).flatten(1).double()
                target -= (torch.linalg.pinv(basis) @ basis @ target.double()).float()
            else:
                target.zero_()


@torch.no_grad()
def run_hooked_pass(model, ids, edits=(), prompt_index=0, recorded=(), find_module=find_site_module, head_count=None):
    """Return one prompt's [position, vocabulary] log-probabilities under `edits`, and the `recorded` activations.

    `recorded` lists (block, site) pairs, each of which gives a [position, width] array. `find_module` has the
    signature of `find_site_module`, and `head_count` defaults to the config's.
    """
    head_count = head_count or getattr(model.config.get_text_config(), "num_attention_heads", 0)
    activations = {}

    def register_hook(block, site, callback):
        """Call `callback` on a mutable copy of the site's [position, width] activations, and return the handle."""

        def pass_activations(values):
            """Return a module's inputs or outputs, with the first replaced by the copy that `callback` received."""
            hidden = values[0] if isinstance(values, tuple | list) else values
            # Gemma 3n has [stream, prompt, position, width] states, and the streams count as part of the width.
            stream_axis = 2 if hidden.shape[1:-1] == (1, len(ids)) else 0
            edited = hidden.movedim(0, stream_axis).clone(memory_format=torch.contiguous_format)
            callback(edited.view(len(ids), -1))
            edited = edited.movedim(stream_axis, 0)
            return type(values)([edited, *values[1:]]) if isinstance(values, tuple | list) else edited

        module = find_module(model, block, site)
        if site == "head":
            return module.register_forward_pre_hook(lambda _, inputs: pass_activations(inputs))
        return module.register_forward_hook(lambda _, __, output: pass_activations(output))

    with ExitStack() as stack:
        for edit in edits:
            stack.enter_context(
                register_hook(
                    edit.block, edit.site, lambda values, e=edit: _apply_edit(e, prompt_index, head_count, values)
                )
            )
        for point in recorded:
            stack.enter_context(
                register_hook(*point, lambda values, key=point: activations.update({key: values.clone()}))
            )
        logits = model(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0]
    return logits.log_softmax(-1).numpy(), [activations[point].numpy() for point in recorded]

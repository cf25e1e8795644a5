"""Four sweeps of interventions, against their arithmetic floor and against three peers that use hooks.

A sweep reads the clean prompts' activations, and patches them into the corrupt prompts. Its floor is the number of
operations that it needs, at the best rate that this machine reaches on a long prompt.
"""

import timeit
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import pytest
import torch

from benchmarks.subjects import load_stock_model
from benchmarks.test_architectures import measure_peak_bytes
from graphicl.edits import Add, Replace
from graphicl.models.runtime.hooked_model import find_blocks
from graphicl.store.memory import MemoryStore
from tests.helpers.hooked_passes import find_site_module

SIZES = {"8x15": (8, 15), "64x15": (64, 15), "2x200": (2, 200)}  # The number of prompts, and their mean length.
SWEEPS = ("residual", "head", "mlp", "all-positions")
TOKENS = [1000, 2000]
FIRST_DIFFERENCE = 4  # The first position at which a clean and a corrupt prompt differ.
MAX_FLOOR_SECONDS = 12  # Of a larger sweep, graphicl runs a random sample of the edits with about this floor.
PEER_EDIT_COUNT = 3  # Each edit costs a peer one whole pass, so the peers are timed on this many and scaled up.


@dataclass(frozen=True)
class Costs:
    """The multiply-adds of one token in the parts of a block, of one key, and of the output head."""

    block_count: int
    block: int
    queries: int
    keys_and_values: int
    key: int
    head: int

    @classmethod
    def from_model(cls, model):
        config = model.config
        head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        query_width = head_width * config.num_attention_heads
        key_width = head_width * getattr(config, "num_key_value_heads", config.num_attention_heads)
        block = sum(weight.numel() for weight in find_blocks(model)[0].parameters() if weight.ndim > 1)
        projections = config.hidden_size * query_width, 2 * config.hidden_size * key_width
        return cls(config.num_hidden_layers, block, *projections, 2 * query_width, model.lm_head.weight.numel())

    def count_span(self, start, length, first_block):
        """Return the cost of the positions from `start` on, where the last block is needed only at the last one."""
        if first_block >= self.block_count:
            return 0
        positions = np.arange(start, length)
        inner_blocks = (self.block_count - 1 - first_block) * (self.block + self.key * (positions + 1)).sum()
        return inner_blocks + (len(positions) - 1) * self.keys_and_values + self.block + self.key * length


@dataclass(frozen=True)
class Workload:
    """One sweep on some prompts. Each of `points` is an edit's (block, position, head)."""

    sweep: str
    clean: list
    corrupt: list
    points: list
    vector: np.ndarray

    @property
    def site(self):
        return "residual" if self.sweep == "all-positions" else self.sweep

    @cached_property
    def lengths(self):
        return np.array(list(map(len, self.clean)))

    def count_edit(self, costs, block, position, length):
        """Return the multiply-adds that one edit of a prompt of `length` tokens needs."""
        start = 0 if position == "all" else position % length
        is_unread = block == costs.block_count - 1 and position != "all" and start < length - 1
        if is_unread or (self.sweep == "residual" and start < FIRST_DIFFERENCE):
            return 0
        own_block = costs.block - costs.queries - costs.keys_and_values if self.sweep == "head" else 0
        return own_block + costs.count_span(start, length, block + 1) + costs.head

    def count_operations(self, costs):
        """Return the multiply-adds of the whole sweep, with its clean and corrupt passes."""
        pass_count = 1 if self.sweep == "all-positions" else 2
        edit_costs = (self.count_edit(costs, *point[:2], length) for point in self.points for length in self.lengths)
        return sum(edit_costs) + pass_count * sum(costs.count_span(0, length, 0) for length in self.lengths)

    def run_graphicl(self, study):
        """Return the [prompt, edit, token] log-probabilities through the public API, from an empty store."""
        study.runner.store = MemoryStore()
        if self.sweep == "all-positions":
            edits = [Add(block, self.vector, "all") for block, _, _ in self.points]
        else:
            positions = sorted({position for _, position, _ in self.points})
            states = study.states(self.clean, range(study.model.blocks), positions, site=self.site)
            edits = []
            for block, position, head in self.points:
                state = states[:, block, positions.index(position)]
                edits.append(Replace(block, state if head is None else state[:, head], position, self.site, head))
        return study.edited(self.corrupt, edits, TOKENS)[:, :, 0]

    def pad_prompts(self, prompts, device):
        """Return `prompts` as a batch. Padding on the right needs no mask."""
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True).to(device)

    def apply_edit(self, point, activations, clean_activations, head_count):
        """Apply the edit `point` in place to a batch's activations."""
        _, position, head = point
        if position == "all":
            activations += torch.tensor(self.vector).to(activations)
            return
        index = np.arange(len(self.lengths)), position % self.lengths
        if head is not None:
            activations = activations.view(*activations.shape[:2], head_count, -1)
            clean_activations = clean_activations.view(activations.shape)
            index = *index, head
        activations[index] = clean_activations[index]


def build_workload(model, sweep, size):
    """Return the whole sweep on prompts of `size`, whose lengths differ by up to two tokens either way."""
    prompt_count, length = SIZES[size]
    rng = np.random.default_rng(0)
    clean = [
        rng.integers(100, 10_000, length + offset).tolist() for offset in np.resize([0, 1, -1, 2, -2], prompt_count)
    ]
    corrupt = [[*ids[:FIRST_DIFFERENCE], ids[FIRST_DIFFERENCE] + 1, *ids[FIRST_DIFFERENCE + 1 :]] for ids in clean]
    positions = {"residual": range(-min(map(len, clean)), 0), "all-positions": ["all"]}.get(sweep, [-1])
    heads = range(model.config.num_attention_heads) if sweep == "head" else [None]
    points = list(product(range(model.config.num_hidden_layers), positions, heads))
    return Workload(sweep, clean, corrupt, points, rng.normal(size=model.config.hidden_size).astype(np.float32))


class HookPeer:
    """Batched transformers hooks. The head runs only at each prompt's last position."""

    def __init__(self, model, _study):
        self.model = model

    def run_pass(self, workload, ids, callbacks):
        """Return the last positions' logits. `callbacks` maps a block to a function that may edit its activations."""

        def pass_activations(callback, values):
            callback(values[0] if isinstance(values, tuple) else values)

        with ExitStack() as stack:
            for block, callback in callbacks.items():
                module = find_site_module(self.model, block, workload.site)
                if workload.site == "head":
                    hook = module.register_forward_pre_hook(lambda _, x, f=callback: pass_activations(f, x))
                else:
                    hook = module.register_forward_hook(lambda _, __, x, f=callback: pass_activations(f, x))
                stack.enter_context(hook)
            hidden = self.model.base_model(ids, use_cache=False).last_hidden_state
        return self.model.lm_head(hidden[np.arange(len(ids)), workload.lengths - 1])


class TransformerLensPeer:
    """TransformerLens hooks on the whole batch."""

    def __init__(self, model, study):
        from graphicl.models.engines.transformer_lens import TransformerLensBackend

        self.bridge = TransformerLensBackend(model, study.model.tokenizer).bridge

    def run_pass(self, workload, ids, callbacks):
        name = {"residual": "hook_out", "mlp": "mlp.hook_out", "head": "attn.hook_z"}[workload.site]
        hooks = [(f"blocks.{block}.{name}", lambda x, hook, f=f: f(x)) for block, f in callbacks.items()]
        return self.bridge.run_with_hooks(ids, fwd_hooks=hooks)[np.arange(len(ids)), workload.lengths - 1]


class NnsightPeer:
    """An nnsight trace of the whole batch. The head runs only at each prompt's last position."""

    def __init__(self, model, _study):
        self.model = model
        self.traced = pytest.importorskip("nnsight", reason="needs the benchmark extra").NNsight(model.base_model)
        self.paths = {module: path for path, module in model.base_model.named_modules()}

    def run_pass(self, workload, ids, callbacks):
        envoys = [
            self.traced.get(self.paths[find_site_module(self.model, block, workload.site)]) for block in callbacks
        ]
        with self.traced.trace(ids, use_cache=False):
            for envoy, callback in zip(envoys, callbacks.values(), strict=True):
                callback(envoy.input if workload.site == "head" else envoy.output)
            hidden = self.traced.output.last_hidden_state.save()
        return self.model.lm_head(hidden[np.arange(len(ids)), workload.lengths - 1])


PEERS = {"hooks": HookPeer, "TransformerLens": TransformerLensPeer, "nnsight": NnsightPeer}


@torch.no_grad()
def time_peer(peer, workload, model, expected):
    """Return the seconds that `peer` would take for `workload`, after checking its outputs against `expected`."""
    clean_ids, corrupt_ids = (workload.pad_prompts(ids, model.device) for ids in (workload.clean, workload.corrupt))
    edit_indices = np.linspace(0, len(workload.points) - 1, PEER_EDIT_COUNT + 2).astype(int)[1:-1]
    clean_activations = {}
    blocks = sorted({workload.points[index][0] for index in edit_indices})
    peer.run_pass(workload, clean_ids, {b: lambda x, b=b: clean_activations.update({b: x.clone()}) for b in blocks})
    seconds = []
    for index in edit_indices:
        point = workload.points[index]

        def apply_edit(activations, point=point):
            workload.apply_edit(point, activations, clean_activations[point[0]], model.config.num_attention_heads)

        start = timeit.default_timer()
        outputs = peer.run_pass(workload, corrupt_ids, {point[0]: apply_edit}).log_softmax(-1)[:, TOKENS].float().cpu()
        seconds.append(timeit.default_timer() - start)
        np.testing.assert_allclose(outputs, expected[:, index], atol=1e-3 if model.dtype == torch.float32 else 1)
    return min(seconds) * (len(workload.points) + (workload.sweep != "all-positions"))


@pytest.fixture(scope="module")
def model(study):
    return load_stock_model(study.model).requires_grad_(False)


@pytest.fixture(scope="module")
def peers(study, model):
    """Each peer by name. TransformerLens modifies its model, so it has a copy."""
    return {
        name: peer(load_stock_model(study.model) if peer is TransformerLensPeer else model, study)
        for name, peer in PEERS.items()
    }


def measure_best_rate(study, model, costs):
    """Return the most multiply-adds per second that graphicl or stock transformers reaches on 1,000 tokens."""
    ids = np.random.default_rng(0).integers(100, 10_000, 1000)

    def run_graphicl():
        study.runner.store = MemoryStore()
        study.states(ids, -1)

    def run_stock():
        model.base_model(torch.tensor(ids[None], device=model.device), use_cache=False).last_hidden_state[0, -1].cpu()

    seconds = min(min(timeit.repeat(function, number=1, repeat=3)) for function in (run_graphicl, run_stock))
    return costs.block_count * (costs.block + costs.key * (np.arange(len(ids)) + 1)).sum() / seconds


@pytest.fixture(scope="module")
def best_rate(study, model):
    return measure_best_rate(study, model, Costs.from_model(model))


@pytest.mark.parametrize("sweep", SWEEPS)
@pytest.mark.parametrize("size", SIZES)
def test_sweep(size, sweep, study, model, peers, best_rate, benchmark, record_property):
    costs = Costs.from_model(model)
    whole = build_workload(model, sweep, size)
    share = min(1, MAX_FLOOR_SECONDS * best_rate / whole.count_operations(costs))
    sample_size = max(round(share * len(whole.points)), PEER_EDIT_COUNT + 2)
    indices = np.sort(np.random.default_rng(0).permutation(len(whole.points))[:sample_size])
    workload = Workload(sweep, whole.clean, whole.corrupt, [whole.points[index] for index in indices], whole.vector)
    study.states(workload.clean[0], 0, site=workload.site)  # Validates the site.
    floor_seconds = workload.count_operations(costs) / best_rate

    outputs = benchmark.pedantic(workload.run_graphicl, (study,), rounds=1 if floor_seconds > 5 else 2)
    seconds = benchmark.stats.stats.min
    summary = (
        f"{len(indices)} of {len(whole.points)} edits in {seconds:.2f} s, {seconds / floor_seconds:.2f}× the floor"
    )
    summary += "".join(
        f", {name} {time_peer(peer, workload, model, outputs) / seconds:.1f}×" for name, peer in peers.items()
    )
    record_property(f"{sweep}, {size}", summary)


@pytest.mark.parametrize("size", SIZES)
def test_peak_memory(size, study, model, record_property):
    """Compare torch's peak during a sweep with that of the weights and one stock pass over the same prompts."""
    if model.device.type != "cpu":
        pytest.skip("it reads the CPU allocator's events")
    whole = build_workload(model, "residual", size)
    last_points = [point for point in whole.points if point[0] >= model.config.num_hidden_layers - 2][-40:]
    workload = Workload(
        whole.sweep, whole.clean, whole.corrupt, [whole.points[-1], (0, -1, None), *last_points], whole.vector
    )
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    forwards = study.runner.loaded_engine.network.forwards
    packed_bytes = sum(module.weight.nbytes for module in forwards if getattr(module, "weight", np.ones(1)).ndim == 2)
    stock_bytes = weight_bytes + measure_peak_bytes(lambda: model(workload.pad_prompts(workload.clean, "cpu")))
    sweep_bytes = weight_bytes + packed_bytes + measure_peak_bytes(lambda: workload.run_graphicl(study))
    record_property(f"peak memory, {size}", f"{sweep_bytes / stock_bytes:.2f}× the weights and one pass")

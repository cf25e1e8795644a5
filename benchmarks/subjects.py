"""Models, studies and workloads shared by the benchmarks."""

import time
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

import graphicl
from graphicl import edits
from graphicl.evaluation.cases import collect_cases
from graphicl.evaluation.evaluator import UnconditionalEvaluator
from graphicl.execution.runner import Runner
from graphicl.execution.settings import SMALL_MODEL
from graphicl.execution.study import Study
from graphicl.models.engines import selection
from graphicl.models.protocol import Prompt
from graphicl.papers.manifold_steering.learners.geometer import WORDS
from graphicl.papers.nouns import BARE_NOUNS
from tests.helpers.batches import create_batch
from tests.helpers.models import build_word_tokenizer

LLAMA_SHAPE = transformers.LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131_072,
    rms_norm_eps=1e-5,
    dtype="bfloat16",
)
_RANDOM_WEIGHTS_DIRECTORY = "random-weights"
SAMPLE_ROWS = [0, 121, 242]  # The rows of a 243-row sweep on which baselines that need one full pass per row are timed.


@dataclass
class Sweep:
    """Additive interventions at the last position of one prompt, one per row.

    Attributes:
        prompt: The prompt to intervene on.
        tokens: Ids of the tokens whose logits are returned, shape (tokens,).
        blocks: Index of the block whose output each row edits, in ascending order, shape (rows,).
        vectors: The vector that each row adds, shape (rows, hidden size).
    """

    prompt: Prompt
    tokens: np.ndarray
    blocks: np.ndarray
    vectors: np.ndarray

    def compute_logits(self, engine):
        """Return the logits under every intervention, shape (rows, tokens), from one cached pass of `engine`."""
        blocks = np.unique(self.blocks).tolist()
        sweeps = [edits.Sweep(edits.Add(block, self.vectors[self.blocks == block])) for block in blocks]
        logits = create_batch(engine, [self.prompt]).cache(blocks).edited(sweeps, self.tokens, normalize=False)
        return engine.transfer.to_host(logits)[0, :, 0]

    def add_vector(self, row, hidden):
        """Add the vector of `row` to the last position of `hidden` in place, and return `hidden`."""
        hidden[:, -1] += torch.tensor(self.vectors[row]).to(hidden)
        return hidden


def open_study(options, store, model_config=LLAMA_SHAPE):
    settings = {"profile": options.profile or "paper", "device": options.device, "dtype": options.dtype, "store": store}
    if options.model or options.device == "cpu" or not torch.cuda.is_available():
        return graphicl.load((options.model or [SMALL_MODEL])[0], **settings)
    return open_random_weights_study(model_config, store / _RANDOM_WEIGHTS_DIRECTORY, **settings)


def build_all_tasks_tokenizer():
    tokenizer = build_word_tokenizer(extra=[*WORDS, *BARE_NOUNS])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def open_random_weights_study(config, directory, **settings):
    """Return a study of a model whose weights are initialised on the device. Saves only a config and a tokenizer."""
    config.save_pretrained(directory)
    build_all_tasks_tokenizer().save_pretrained(directory)
    runner = graphicl.load(str(directory), **settings).runner
    info = replace(
        runner.info, load=lambda length: selection.start_engine(load_stock_model(runner.info), None, "replay", length)
    )
    return Study(Runner(info, runner.profile, 0, runner.store))


def has_random_weights(info):
    return info.name.endswith(_RANDOM_WEIGHTS_DIRECTORY)


def load_stock_model(info):
    """Return the unmodified transformers model for `info`.

    A model with random weights is created once and shared: engines do not modify its weights, and two copies of the
    8B shape would not fit a 24 GB GPU.
    """
    if has_random_weights(info):
        return _create_random_model(info.name, info.device, info.dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(info.name, dtype=info.dtype, device_map=info.device)
    return model.eval().requires_grad_(False)


@cache
def _create_random_model(directory, device, dtype):
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(directory)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    return model.eval().requires_grad_(False)


def collect_benchmark_cases(profile):
    return [
        case
        for paper in ("graph_learning", "manifold_steering")
        for case in collect_cases(f"graphicl.claims.{paper}", profile)
    ]


def create_study_without_task_checks(runner):
    """Return a study that runs each concept task's experiments even if the model fails the task."""
    return Study(runner, {"concepts": lambda task_run: task_run.compute_concepts()})


def run_all_claims(runner):
    """Evaluate both papers' claims without the control, and return (study, results, elapsed seconds)."""
    study = create_study_without_task_checks(runner)
    evaluator = UnconditionalEvaluator(study)
    cases = collect_benchmark_cases(runner.profile)
    start_time = time.perf_counter()
    evaluator.request_experiments(cases)
    results = [evaluator.evaluate(case) for case in cases]
    return study, results, time.perf_counter() - start_time


def copy_to_numpy(tensor):
    """Return `tensor` as a float32 array. The copy synchronizes with the device, so timings include queued work."""
    return tensor.detach().float().cpu().numpy()

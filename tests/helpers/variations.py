"""Adapters, changes to a model, ambient torch states and forms of input, for tests against a plain forward pass."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import peft
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from graphicl.models.runtime.hooked_model import find_blocks
from tests.helpers.models import SIZES, build_word_tokenizer

CHAT_TEMPLATE = (
    "{{ bos_token }} {% for message in messages %}{{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}the{% endif %}"
)


def build_chat_tokenizer():
    """Return a tokenizer that adds BOS, pads, and has a chat template that also starts with BOS."""
    tokenizer = build_word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.chat_template, tokenizer.pad_token = CHAT_TEMPLATE, "<unk>"
    return tokenizer


def find_layer_names(model):
    """Return the names of the embedding, the head, and the first block's first projection within its block."""
    names = {module: name for name, module in model.named_modules()}
    projection_types = torch.nn.Linear | transformers.pytorch_utils.Conv1D
    modules = find_blocks(model)[0].named_modules()
    projection = next(name for name, module in modules if isinstance(module, projection_types))
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()], projection


# Each takes the results of `find_layer_names`, and returns options of peft.LoraConfig.
LORA_OPTIONS = {
    "plain": lambda embedding, head, projection: {},
    "all linear": lambda *_: {"target_modules": "all-linear"},
    "on the head": lambda embedding, head, projection: {"target_modules": [projection, head]},
    "on the embedding": lambda embedding, head, projection: {"target_modules": [projection, embedding]},
    "saved head": lambda embedding, head, projection: {"modules_to_save": [head]},
    "saved embedding": lambda embedding, head, projection: {"modules_to_save": [embedding]},
    "saved embedding and head": lambda embedding, head, projection: {"modules_to_save": [embedding, head]},
    "tied copies": lambda embedding, head, projection: {"modules_to_save": [embedding], "ensure_weight_tying": True},
    "trainable tokens": lambda *_: {"trainable_token_indices": [3, 4, 7]},
    "replicated layers": lambda *_: {"layer_replication": [(0, 3), (1, 4)]},
    "some layers": lambda *_: {"layers_to_transform": [0, 2]},
    "dora": lambda *_: {"use_dora": True},
    "rslora": lambda *_: {"use_rslora": True},
    "rank pattern": lambda embedding, head, projection: {"rank_pattern": {projection: 2}},
    "biases": lambda *_: {"bias": "all"},
    "lora bias": lambda *_: {"lora_bias": True},
    "dropout": lambda *_: {"lora_dropout": 0.5},
    "pissa": lambda *_: {"init_lora_weights": "pissa"},
    "olora": lambda *_: {"init_lora_weights": "olora"},
    "parameter": lambda embedding, head, projection: {
        "target_modules": [],
        "target_parameters": [f"{projection}.weight"],
    },
}
# peft's other methods that act on weights or layers. POLY and XLORA need more inputs than token ids, and
# LILY is refused, since its router averages over later tokens.
METHODS = [
    method.value
    for method, config_class in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()
    if method.value not in ("LORA", "ADAPTION_PROMPT", "LILY", "POLY", "XLORA")
    and not issubclass(config_class, peft.PromptLearningConfig)
]
_TINY_MODEL_OPTIONS = {
    "ADALORA": {"total_step": 10},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 16, "scaling": 30.0},
    "IA3": {"feedforward_modules": []},
    "MISS": {"r": 4},
    "OFT": {"oft_block_size": 4},
    "RANDLORA": {"r": 4, "randlora_alpha": 4},
    "ROAD": {"group_size": 8},
    "SHIRA": {"r": 4},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "VERA": {"r": 4},
    "WAVEFT": {"n_frequency": 16},
}
ADAPTERS = [*LORA_OPTIONS, *METHODS]


def add_adapter(model, adapter_name):
    """Return `model` with the adapter of this name, whose weights are moved from their initial values."""
    embedding, _, projection = names = find_layer_names(model)
    options = {"task_type": "CAUSAL_LM", "target_modules": [projection]}
    if adapter_name in LORA_OPTIONS:
        config = peft.LoraConfig(r=4, **options | LORA_OPTIONS[adapter_name](*names))
    elif adapter_name == "TRAINABLE_TOKENS":
        config = peft.TrainableTokensConfig(**options | {"target_modules": [embedding], "token_indices": [3, 4, 7]})
    else:
        config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[adapter_name](**options | _TINY_MODEL_OPTIONS.get(adapter_name, {}))
    adapted_model = peft.get_peft_model(model, config)
    for parameter in adapted_model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return adapted_model.eval()


def _shift_output(vector, output, index=slice(None)):
    """Return a block's `output`, a tensor or a tuple, with `vector` added at the positions `index`."""
    hidden = (output[0] if isinstance(output, tuple) else output).clone()
    hidden[:, index] += vector
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


def _build_steering_vector():
    return torch.linspace(-3, 3, SIZES["hidden_size"])


class SteeredBlock(torch.nn.Module):
    """A wrapper that holds its steering vector in a plain attribute."""

    def __init__(self, block):
        super().__init__()
        self.block, self.vector = block, _build_steering_vector()

    def forward(self, *args, **kwargs):
        return _shift_output(self.vector, self.block(*args, **kwargs))


@contextmanager
def wrap_block(model):
    """Replace block 1 with a `SteeredBlock` within the context."""
    blocks = find_blocks(model)
    blocks[1] = SteeredBlock(blocks[1])
    yield
    blocks[1] = blocks[1].block


def hook_block(model, index=slice(None)):
    """Add the steering vector to block 1's output at the positions `index`, and return the hook's handle."""
    vector = _build_steering_vector()
    return find_blocks(model)[1].register_forward_hook(lambda _, __, output: _shift_output(vector, output, index))


def hook_head(model):
    """Add 3 to the logit of token 5, and return the hook's handle."""

    def bias_token(_, __, logits):
        return logits.index_add(-1, torch.tensor([5]), torch.full_like(logits[..., :1], 3))

    return model.get_output_embeddings().register_forward_hook(bias_token)


def hook_globally(model):
    """Add the steering vector to every block's output with a process-wide hook, and return its handle."""
    block_type, vector = type(find_blocks(model)[1]), _build_steering_vector()
    return torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: _shift_output(vector, output) if type(module) is block_type else None
    )


def patch_class(model):
    """Return a patch of the block class's `forward` that adds the steering vector to its output."""
    block_type, vector = type(find_blocks(model)[1]), _build_steering_vector()
    original_forward = block_type.forward
    return mock.patch.object(
        block_type, "forward", lambda *args, **kwargs: _shift_output(vector, original_forward(*args, **kwargs))
    )


@contextmanager
def scale_tensors(tensors):
    """Halve `tensors` through `.data`, which leaves no trace in their version counters."""
    for tensor in tensors:
        tensor.data.mul_(0.5)
    yield
    for tensor in tensors:
        tensor.data.mul_(2)


# Each takes a transformers model, and returns a context manager within which its outputs differ.
MODEL_CHANGES = {
    "none": lambda model: nullcontext(),
    "weights": lambda model: scale_tensors(list(find_blocks(model)[1].parameters())),
    "buffers": lambda model: scale_tensors([buffer for name, buffer in model.named_buffers() if "inv_freq" in name]),
    "wrapper": wrap_block,
    "hook": hook_block,
    "hook at the last index": partial(hook_block, index=-1),
    "hook at a fixed index": partial(hook_block, index=slice(2, 3)),
    "hook on the head": hook_head,
    "global hook": hook_globally,
    "patched class": patch_class,
}
PROCESS_WIDE_CHANGES = ("none", "global hook", "patched class")  # These also reach a model that graphicl loads.


@contextmanager
def _set_temporarily(setter, value, default):
    """Call `setter` with `value` on entry, and with `default` on exit."""
    setter(value)
    try:
        yield
    finally:
        setter(default)


TORCH_STATES = {
    "default": nullcontext,
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "no gradients": torch.no_grad,
    "bfloat16 by default": partial(_set_temporarily, torch.set_default_dtype, torch.bfloat16, torch.float32),
    "float64 by default": partial(_set_temporarily, torch.set_default_dtype, torch.float64, torch.float32),
    "meta by default": partial(torch.device, "meta"),
    "bfloat16 products": partial(_set_temporarily, torch.set_float32_matmul_precision, "medium", "highest"),
    "tf32": partial(_set_temporarily, partial(setattr, torch.backends, "fp32_precision"), "tf32", "none"),
}


def _pad(tokenizer, texts, side, **options):
    """Return the encoding of `texts`, padded on `side`, without modifying `tokenizer`."""
    return copy.deepcopy(tokenizer)(texts, padding=True, padding_side=side, **options)


def _build_conversations(texts):
    """The template's generation prompt is "the", which ends each text."""
    return [[{"role": "user", "content": text.removesuffix(" the")}] for text in texts]


# Each takes a tokenizer and texts that end with " the", and returns a `prompts` argument that means those texts.
INPUT_FORMS = {
    "texts": lambda tokenizer, texts: texts,
    "a generator": lambda tokenizer, texts: (text for text in texts),
    "lists of ids": lambda tokenizer, texts: tokenizer(texts)["input_ids"],
    "int16 tensors": lambda tokenizer, texts: [torch.tensor(ids).short() for ids in tokenizer(texts)["input_ids"]],
    "an encoding": lambda tokenizer, texts: tokenizer(texts),
    "an encoding for each": lambda tokenizer, texts: [tokenizer(text, return_tensors="pt") for text in texts],
    "left padding": lambda tokenizer, texts: _pad(tokenizer, texts, "left", return_tensors="pt"),
    "right padding": lambda tokenizer, texts: dict(_pad(tokenizer, texts, "right", return_tensors="np")),
    "padded Encodings": lambda tokenizer, texts: _pad(tokenizer, texts, "left").encodings,
    "chat messages": lambda tokenizer, texts: _build_conversations(texts),
    "rendered chats": lambda tokenizer, texts: tokenizer.apply_chat_template(
        _build_conversations(texts), tokenize=False, add_generation_prompt=True
    ),
}

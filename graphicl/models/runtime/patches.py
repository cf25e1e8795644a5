"""Finds changes to torch and transformers in this process, which change a checkpoint's outputs but not its key."""

import sys
import sysconfig
from collections.abc import Iterator
from types import FunctionType

import torch

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def list_patches() -> list[str]:
    """Return the names of global forward hooks, and of model code that the user's own code has replaced."""
    registry = torch.nn.modules.module
    hooks = [*registry._global_forward_hooks.values(), *registry._global_forward_pre_hooks.values()]
    patches = [f"the global hook {getattr(hook, '__name__', type(hook).__name__)}" for hook in hooks]
    return patches + sorted({name for name, function in _iterate_model_functions() if _is_user_code(function)})


def _iterate_model_functions() -> Iterator[tuple[str, FunctionType]]:
    """Yield the functions and `forward` methods of torch.nn, and of the transformers models that are imported."""
    for module_name, module in list(sys.modules.items()):
        is_model_code = module_name.startswith("transformers.models.") and ".modeling_" in module_name
        if not (is_model_code or module_name in ("torch.nn", "torch.nn.functional", "transformers.activations")):
            continue
        for name, member in list(vars(module).items()):
            if isinstance(member, type):
                name, member = f"{name}.forward", vars(member).get("forward")
            if isinstance(member, FunctionType):
                yield name, member


def _is_user_code(function: FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package in ("torch", "transformers") or package in sys.stdlib_module_names:
        return False
    return not function.__code__.co_filename.startswith(_LIBRARY_DIRECTORIES)

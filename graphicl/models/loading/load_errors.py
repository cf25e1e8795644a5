"""Translates the exceptions of the hub client and transformers into messages that name the cause and the remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import get_token

from graphicl.errors import SetupError, get_first_line, is_out_of_memory

_TOKEN_REMEDY = "accept its licence on huggingface.co, then run `hf auth login` or set HF_TOKEN"
_LFS_POINTER_PREFIX = b"version https://git-lfs"


@contextmanager
def translate_load_errors(name: str, component: str = "model") -> Iterator[None]:
    """Re-raise any exception in the context as a SetupError of the form "The `component` '`name`' ...".

    A SetupError passes through unchanged.
    """
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # transformers, safetensors and tokenizers share no base class.
        raise SetupError(f"The {component} '{name}' {_explain_error(error)}.") from error


def reject_lfs_pointers(paths: list[Path]) -> None:
    """Raise SetupError if any of `paths` is a Git LFS pointer instead of the file's content."""
    for path in paths:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
                raise SetupError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` there.")


def _list_causes(error: BaseException) -> list[BaseException]:
    """Return the exception chain of `error`, outermost first."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def get_http_status(error: BaseException) -> int:
    """Return the status of the HTTP response that caused `error`, or 0 if there was none."""
    statuses = (getattr(getattr(cause, "response", None), "status_code", 0) for cause in _list_causes(error))
    return next(filter(None, statuses), 0)


def _has_cause(error: BaseException, error_type: type) -> bool:
    """Return whether any exception in the chain of `error` is an `error_type`."""
    return any(isinstance(cause, error_type) for cause in _list_causes(error))


def _join_messages(error: BaseException) -> str:
    """Return the messages of all exceptions in the chain of `error`, in lower case."""
    return " ".join(map(str, _list_causes(error))).lower()


def _explain_error(error: BaseException) -> str:
    """Return the cause and the remedy of `error`, as the predicate of a sentence about the model.

    The whole chain is searched, because the libraries wrap each other's exceptions.
    """
    return _explain_hub_error(error) or _explain_local_error(error)


def _explain_hub_error(error: BaseException) -> str | None:
    """Return the explanation of a failed request to the hub, or None if `error` has another cause."""
    status = get_http_status(error)
    messages = _join_messages(error)
    is_gated = _has_cause(error, hub_errors.GatedRepoError)
    if status == 429:
        return "cannot be fetched, as the hub is limiting requests (429). Wait a few minutes, or set HF_TOKEN"
    if status >= 500:
        return f"cannot be fetched, as the hub is down ({status}). Try again later, or give a directory"
    if status == 401 and get_token() and not is_gated and ("expired" in messages or "invalid credentials" in messages):
        return "cannot be fetched, as your token has expired or is invalid. Run `hf auth login`, or renew HF_TOKEN"
    if is_gated:
        return f"needs a token: {_TOKEN_REMEDY}"
    if _has_cause(error, hub_errors.RevisionNotFoundError):
        return "has no such revision. Check the part after '@'"
    if _has_cause(error, hub_errors.HFValidationError):
        return "does not exist: it is neither a directory nor a name of the form OWNER/MODEL"
    if _has_cause(error, hub_errors.RepositoryNotFoundError) or status in (401, 403):
        return f"does not exist, or needs a token. Check the name. If it is gated or private, {_TOKEN_REMEDY}"
    if status == 404:
        return "has no config in transformers' format. Give a repository that save_pretrained or push_to_hub wrote"
    if _has_cause(error, hub_errors.OfflineModeIsEnabled):
        return "is not downloaded in full, and HF_HUB_OFFLINE is set. Unset it, or give a directory"
    if _has_cause(error, hub_errors.LocalEntryNotFoundError) or type(error).__module__.startswith("httpx"):
        return (
            "cannot be fetched, as the connection to the hub failed. Try again, give a directory, or set "
            "HF_HUB_OFFLINE=1 if all of its files are downloaded"
        )
    return None


def _explain_local_error(error: BaseException) -> str:
    """Return the explanation of a failure to write or load the files, or a generic one."""
    causes = _list_causes(error)
    messages = _join_messages(error)
    if any(getattr(cause, "errno", None) == errno.ENOSPC for cause in causes):
        return "cannot be downloaded, as the disk is full. Free disk space, or set HF_HOME to another directory"
    if any(map(is_out_of_memory, causes)):
        return "does not fit in memory. Free memory, or use another --device, a smaller --dtype or a smaller model"
    if "weights only load failed" in messages:
        return "has pickled weights that hold more than tensors, and could run code. Save them as safetensors"
    if any(type(cause).__name__ == "SafetensorError" for cause in causes) or "pytorchstreamreader" in messages:
        detail = get_first_line(causes[-1])
        return f"has a weight file that is corrupt or truncated ({detail}). Copy or download it again"
    if "ignore_mismatched_sizes" in messages or "size mismatch" in messages:
        return "has weights whose shapes do not match its config. Use the config that they were saved with"
    if "trust_remote_code" in messages or "custom code" in messages:
        return "needs remote code, which graphicl never runs. Use a version in transformers' own format"
    if _has_cause(error, ImportError):
        return f"needs a package that is not installed: {get_first_line(error)}. Install that package"
    return f"cannot be loaded: {get_first_line(error)}. Check that transformers can load it, without remote code"

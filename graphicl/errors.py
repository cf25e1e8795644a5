"""The three exceptions that leave a claim without an estimate, and helpers for other libraries' exceptions."""

_OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "cannot allocate memory")


class SetupError(Exception):
    """The run cannot continue until the user changes its setup. The message states the cause and the remedy."""


class MeasurementError(Exception):
    """One measurement failed. The claims that depend on it get the verdict `error`."""


class NotApplicable(Exception):  # noqa: N818
    """The claim is undefined for this subject or profile. The message is the reason in the report."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error` without its final period, or the class name if it is empty."""
    lines = str(error).strip().splitlines()
    first_line = lines[0] if lines else type(error).__name__
    return first_line.removesuffix(".")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed memory allocation.

    torch has a dedicated exception class only for CUDA, and raises a plain RuntimeError for other devices.
    """
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY_PHRASES)

"""The base class of profile sections, and the constrained types of their values."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, WrapValidator

MAX_SAMPLE_SIZE = 100_000
MAX_PROMPT_LENGTH = 32_768

_Number = TypeVar("_Number", int, float)


class Section(BaseModel):
    """One TOML table of a profile. Keys named `length` or `lengths` are truncated to the model's context length."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    def count_tokens(self) -> int:
        """Return the approximate token cost, which is used to reject a mistyped size before any prompt is built."""
        return 0

    def list_words(self) -> list[str]:
        """Return the words that every reference subject must have as tokens."""
        return []

    def check_against(self, sections: Mapping[str, "Section"]) -> None:
        """Raise ValueError if this section is inconsistent with the profile's other `sections`."""

    def list_prompt_lengths(self) -> dict[str, list[int]]:
        """Return the values of the keys `length` and `lengths`, where present, each as a list."""
        return {
            key: value if isinstance(value, list) else [value]
            for key, value in self
            if key in ("length", "lengths") and isinstance(value, int | list)
        }

    def truncate_to(self, limit: int) -> Self:
        """Return a copy whose prompt lengths are capped at `limit`, sorted and deduplicated."""
        updates: dict[str, int | list[int]] = {}
        for key, lengths in self.list_prompt_lengths().items():
            capped_lengths = sorted({min(length, limit) for length in lengths})
            if capped_lengths != lengths:
                updates[key] = capped_lengths if key == "lengths" else capped_lengths[0]
        return self.model_copy(update=updates)


def sort_unique(values: list[_Number]) -> list[_Number]:
    """Return `values` in ascending order, without duplicates."""
    return sorted(set(values))


def explain_union(message: str) -> WrapValidator:
    """Return a validator for a union type that replaces its members' separate errors with one `message`."""

    def validate_union(value: object, handler: Callable[[object], object]) -> object:
        """Return `handler(value)`, and replace the errors of the union's members with `message`."""
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(f"{message}, not {value!r:.60}") from error

    return WrapValidator(validate_union)


SWEEP_LIMITS: Any = Field(min_length=1, max_length=256)  # The size limits of a list of values to sweep over.

Count = Annotated[int, Field(ge=1, le=MAX_SAMPLE_SIZE)]
Length = Annotated[int, Field(ge=2, le=MAX_PROMPT_LENGTH)]
Layer = Annotated[int, Field(ge=0, le=31)]
Lengths = Annotated[list[Length], SWEEP_LIMITS, AfterValidator(sort_unique)]
Layers = Annotated[list[Layer], SWEEP_LIMITS, AfterValidator(sort_unique)]
Strengths = Annotated[list[float], SWEEP_LIMITS, AfterValidator(sort_unique)]
Blocks = Annotated[
    Annotated[list[Annotated[int, Field(ge=0, le=1023)]], AfterValidator(sort_unique)] | Literal["all"],
    explain_union('give "all" or a list of non-negative integers'),
]

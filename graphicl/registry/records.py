"""The records that describe a registered subject source, control or paper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Source:
    """A kind of subject that is not a language model, and so provides only the experiments that it lists.

    Attributes:
        name: The value of --model that selects it. A name that ends in a colon is a prefix, followed by a directory.
        open: Takes (name, settings, store, console), and returns the Study.
        marker: The pytest marker of the claims that run on this subject regardless of --model, if there are any.
        title: The subject's display name in reports.
    """

    name: str
    open: Callable[..., Any]
    marker: str | None
    title: str


@dataclass(frozen=True)
class ControlSpec:
    """A control: a subject that is derived from the one under test, and should not pass a claim.

    Attributes:
        description: A noun phrase for reports, including its article.
        build: Takes the Study under test, and returns the control's Study.
        waives_preconditions: Whether claims run on the control even if their preconditions do not hold.
    """

    description: str
    build: Callable[..., Any]
    waives_preconditions: bool


@dataclass(frozen=True)
class Headline:
    """A main claim of a paper, paired with a stricter claim that tests whether the paper's conclusion follows.

    Attributes:
        claim: The id of the claim as the paper states it.
        description: The report's summary of that claim.
        strict_claim: The id of the stricter claim.
        strict_description: The report's summary of the stricter claim.
    """

    claim: str
    description: str
    strict_claim: str
    strict_description: str


@dataclass(frozen=True)
class Paper:
    """A paper's metadata, for the summary at the top of a report.

    Attributes:
        title: The paper's title.
        authors: The authors, as the report cites them.
        arxiv: The arXiv identifier.
        claim_prefixes: The prefixes of its claims' ids.
        headlines: Its main claims.
        summary: Takes the paper's results, and returns one or two lines of text.
    """

    title: str
    authors: str
    arxiv: str
    claim_prefixes: Sequence[str]
    headlines: Sequence[Headline] = ()
    summary: Callable[..., list[str]] = lambda _: []

"""The pytest plugin. It is loaded by name, with `-p graphicl.plugin`, so installing graphicl changes no other run."""

import pytest

from graphicl.evaluation.decorators import Expect, claim, for_each, requires, witnesses
from graphicl.plugin.options import check_options, pytest_addoption
from graphicl.registry import get_registry

__all__ = ["Expect", "claim", "for_each", "pytest_addoption", "requires", "witnesses"]

_MARKERS = {
    "claim": "a paper's claim; apply it with graphicl.plugin.claim",
    "requires": "a claim's precondition; apply it with graphicl.plugin.requires",
    "witnesses": "a claim's own tests; apply it with graphicl.plugin.witnesses",
    "for_each": "a parameter whose values the profile gives; apply it with graphicl.plugin.for_each",
    "headline": "a paper's main claims, and their stricter partners",
    "gpu": "needs the subject model, on whichever device the run uses",
}


def pytest_configure(config: pytest.Config) -> None:
    """Validate the options, and register the markers, fixtures and hooks."""
    from graphicl.plugin import fixtures
    from graphicl.plugin.hooks import CLAIMS_PLUGIN, ClaimsPlugin
    from graphicl.plugin.reporter import SessionReporter

    check_options(config)
    source_markers = {
        source.marker: f"a claim about the subject {source.name}" for source in get_registry().sources if source.marker
    }
    for name, description in (_MARKERS | source_markers).items():
        config.addinivalue_line("markers", f"{name}: {description}")
    claims_plugin = ClaimsPlugin(config)
    config.stash[CLAIMS_PLUGIN] = claims_plugin
    plugins = (
        fixtures,
        fixtures.ExperimentFixtures(config),
        claims_plugin.selection,
        claims_plugin,
        SessionReporter(config, claims_plugin),
    )
    for plugin in plugins:
        config.pluginmanager.register(plugin)

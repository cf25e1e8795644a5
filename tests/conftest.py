"""Fixtures and Hypothesis settings shared by all tests."""

import time
from contextlib import ExitStack

import pytest
from huggingface_hub import constants, hf_api
from hypothesis import settings

from graphicl.registry import get_registry
from tests.helpers.browser import browser  # noqa: F401
from tests.helpers.claim_factories import CLAIM_MODULE_HEADER
from tests.helpers.mock_hub import serve_mock_hub
from tests.helpers.models import save_tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


# A test that uses one of these fixtures gets its marker.
_MARKERS_BY_FIXTURE = {"browser": "browser", "byte_level_study": "network", "check": "slow"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the markers in `_MARKERS_BY_FIXTURE`, before -m deselects by them."""
    for item in items:
        for fixture in _MARKERS_BY_FIXTURE.keys() & item.fixturenames:
            item.add_marker(_MARKERS_BY_FIXTURE[fixture])


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Return the directory of a small Llama checkpoint with random weights."""
    return save_tiny_model("llama", tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def shared_store(request, tmp_path_factory):
    """Return a store directory for all xdist workers, so that tests that only read measurements compute each once."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if hasattr(request.config, "workerinput") else base_directory) / "shared-store"
    directory.mkdir(exist_ok=True)
    return directory


@pytest.fixture
def declarations(monkeypatch):
    """Restore the registry's experiments and profile sections after the test."""
    for name in ("experiments", "sections"):
        monkeypatch.setattr(get_registry(), name, dict(getattr(get_registry(), name)))


@pytest.fixture
def check(declarations, monkeypatch, pytester, tiny_llama, shared_store):
    """Return a function that runs the claims in `source` with in-process pytest. `options` override the defaults."""
    # As under `graphicl check`. Scanning the installed packages for plugins would slow every run.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run_claims(source, *options, models=(tiny_llama,)):
        """Write `source` as a claim module, run it on `models`, and return pytester's result."""
        pytester.makepyfile(test_made=CLAIM_MODULE_HEADER + source)
        defaults = {"--profile": "smoke", "--device": "cpu", "--store": shared_store}
        overridden = {option.partition("=")[0] for option in options}
        default_options = [f"{name}={value}" for name, value in defaults.items() if name not in overridden]
        if "--model" not in overridden:
            default_options += [f"--model={model}" for model in models]
        return pytester.runpytest_inprocess(
            "-p", "graphicl.plugin", "-p", "no:cacheprovider", *default_options, *options
        )

    return run_claims


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Return a function that serves `name=directory` repositories from a mock hub and points this process at it."""

    def start_hub(**repositories):
        """Serve `repositories`, point huggingface_hub at the server, disable retry delays, and return the server."""
        server = stack.enter_context(serve_mock_hub(**repositories))
        address = server.address
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # Telemetry would cache the mock's responses.
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setattr(time, "sleep", lambda _: None)
        return server

    with ExitStack() as stack:
        yield start_hub

"""Reuse, invalidation, integrity, locking and pruning of stored measurements."""

import errno
import io
import os
import re
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

import graphicl
from graphicl.errors import MeasurementError, SetupError
from graphicl.execution.runner import Runner
from graphicl.session.provenance import create_report
from graphicl.store.disk import Store
from graphicl.store.keys import compute_digest
from tests.helpers.cli import run_cli
from tests.helpers.models import build_tiny_model


def load_study(model, store, **options):
    """Return a study of `model`, by default under the smoke profile and on the CPU."""
    return graphicl.load(str(model), **{"profile": "smoke", "device": "cpu", "store": store, **options})


def list_chunk_paths(store):
    return sorted(store.rglob("*.safetensors"))


def test_rerun_does_not_load_weights(tiny_llama, tmp_path):
    expected = load_study(tiny_llama, tmp_path).steering()
    rerun = load_study(tiny_llama, tmp_path)
    rerun.runner.info = replace(rerun.runner.info, load=None)
    assert rerun.steering().equals(expected)
    assert rerun.runner.engine_info[:2] == ("replay", None)


def test_larger_sample_reuses_stored_chunks(tiny_llama, tmp_path):
    load_study(tiny_llama, tmp_path).learning()
    (tmp_path / "larger.toml").write_text('extends = "smoke"\n[learning]\nwalks = 5')
    larger_study = load_study(tiny_llama, tmp_path, profile=str(tmp_path / "larger.toml"))
    assert len(larger_study.learning()) == 10
    assert larger_study.runner.cost.prompts == 2


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "bfloat16"},
        {"engine": "full-passes"},
        {"device": "cuda"},
        {"versions": {"torch": "0"}},
        {"bos_token": None},
    ],
)
def test_key_covers_model_settings_that_affect_values(tiny_llama, tmp_path, change):
    study = load_study(tiny_llama, tmp_path)
    study.learning()
    changed_info = replace(study.runner.info, **change)
    changed_study = type(study)(Runner(changed_info, study.runner.profile, 0, study.runner.store))
    changed_study.learning()
    assert changed_study.runner.cost.prompts == 8


def test_key_covers_the_steering_vector(tiny_llama, tmp_path):
    load_study(tiny_llama, tmp_path).steering()
    (tmp_path / "larger.toml").write_text('extends = "smoke"\n[steering]\ntraining_contexts = 5')
    larger_study = load_study(tiny_llama, tmp_path, profile=str(tmp_path / "larger.toml"))
    larger_study.steering()
    assert larger_study.runner.cost.prompts == 2 + 2 * 4


def test_overwriting_weights_invalidates_stored_chunks(tiny_llama, tmp_path):
    model_directory = shutil.copytree(tiny_llama, tmp_path / "model")
    original_study = load_study(model_directory, tmp_path / "store")
    original_result = original_study.learning()
    build_tiny_model("llama", seed=1).save_pretrained(tmp_path / "new")
    shutil.copyfile(tmp_path / "new" / "model.safetensors", model_directory / "model.safetensors")
    # The new file has the same name, size and modification time as the old one.
    shutil.copystat(tiny_llama / "model.safetensors", model_directory / "model.safetensors")
    assert not np.allclose(
        load_study(model_directory, tmp_path / "store").learning()["accuracy"], original_result["accuracy"]
    )
    with pytest.raises(SetupError, match="changed during the run"):
        original_study.patching()


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
    ],
)
def test_corrupted_chunk_is_recomputed(tiny_llama, tmp_path, corrupt_bytes):
    study = load_study(tiny_llama, tmp_path)
    assert study.runner.engine_info
    (engine_info_path,) = list_chunk_paths(tmp_path)
    expected = study.learning()
    chunk_path = next(path for path in list_chunk_paths(tmp_path) if path != engine_info_path)
    chunk_path.write_bytes(corrupt_bytes(chunk_path.read_bytes()))
    rerun = load_study(tiny_llama, tmp_path)
    np.testing.assert_allclose(rerun.learning()["accuracy"], expected["accuracy"], rtol=1e-4)
    assert rerun.runner.cost.prompts == 1


def test_non_finite_value_is_not_stored(tmp_path):
    with pytest.raises(MeasurementError, match="not finite"):
        Store(tmp_path).put("key", {"logits": np.array([1, np.inf])})
    assert list_chunk_paths(tmp_path) == []


def test_batch_is_halved_after_out_of_memory_error(tiny_llama, tmp_path, monkeypatch):
    expected = load_study(tiny_llama, tmp_path / "a").learning()
    study = load_study(tiny_llama, tmp_path / "b")
    backend = study.runner.loaded_engine.backend
    original_logits = backend.compute_logits
    max_batch_size = 1

    def compute_logits_with_memory_limit(ids, *arguments, **options):
        """Return the logits, or raise OutOfMemoryError if `ids` has over `max_batch_size` prompts."""
        import torch

        if len(ids) > max_batch_size:
            raise torch.OutOfMemoryError
        return original_logits(ids, *arguments, **options)

    monkeypatch.setattr(backend, "compute_logits", compute_logits_with_memory_limit)
    np.testing.assert_allclose(study.learning()["accuracy"], expected["accuracy"], rtol=1e-4)
    with pytest.raises(MeasurementError, match="Out of memory"):
        study.patching()


def test_distinct_values_have_distinct_digests():
    values = [
        1,
        1.0,
        "1",
        (1,),
        ((1,),),
        [1, 2],
        [[1], 2],
        np.ones(1),
        np.ones((1, 1)),
        np.ones(1, dtype=int),
        {"a": 1},
        None,
    ]
    assert len({compute_digest(value) for value in values}) == len(values)


def test_read_only_store_serves_existing_chunks(tiny_llama, tmp_path, monkeypatch):
    expected = load_study(tiny_llama, tmp_path).learning()

    def raise_read_only_error(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    for name in ("pathlib.Path.mkdir", "pathlib.Path.write_bytes", "os.utime"):
        monkeypatch.setattr(name, raise_read_only_error)
    study = load_study(tiny_llama, tmp_path)
    assert study.learning().equals(expected)
    assert create_report(study.runner, tmp_path, [], 0).subject.parameters > 0
    with pytest.raises(SetupError, match="Read-only file system"):
        study.patching()


def test_waiting_for_a_lock_is_logged(tmp_path):
    runner = load_study("reference:copier", tmp_path).runner
    message_flushed = threading.Event()
    runner.console = Console(file=io.StringIO())
    runner.console.file.flush = message_flushed.set

    def acquire_and_release_lock():
        with runner.acquire_lock("key", "steering"):
            pass

    with runner.acquire_lock("key", "steering"):
        assert runner.console.file.getvalue() == ""
        waiting_thread = threading.Thread(target=acquire_and_release_lock)
        waiting_thread.start()
        message_flushed.wait(timeout=60)
    waiting_thread.join()
    assert runner.console.file.getvalue().startswith("steering: waiting for another process")


def test_prune_deletes_only_expired_store_files(tmp_path):
    study = load_study("reference:copier", tmp_path)
    study.learning()
    study.patching()
    user_file = list_chunk_paths(tmp_path)[0].with_name("user.safetensors")
    user_file.write_text("User data")
    for path in list_chunk_paths(tmp_path):
        os.utime(path, (0, 0))
    load_study("reference:copier", tmp_path).learning()
    output = run_cli("store", "--store=.", cwd=tmp_path)
    assert re.search(r"in the last day +8 .*before that +4 .*total +12 ", output, re.S)
    assert len(list_chunk_paths(tmp_path)) == 13
    run_cli("store", "--store=.", "--prune=30", cwd=tmp_path)
    rerun = load_study("reference:copier", tmp_path)
    rerun.learning()
    assert len(list_chunk_paths(tmp_path)) == 9
    assert user_file.exists()
    assert rerun.runner.cost.prompts == 0


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_file_system_without_locks_still_measures(error_code, tmp_path, monkeypatch):
    def fail_to_lock(*_):
        """Raise OSError with `error_code`, as a file system without locks does."""
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr("fcntl.flock", fail_to_lock)
    assert len(load_study("reference:copier", tmp_path).learning()) == len(list_chunk_paths(tmp_path)) == 8

"""Seeded random number generators."""

import hashlib

import numpy as np


def create_rng(seed: int, *labels: str | int | float) -> np.random.Generator:
    """Return a generator whose state depends only on `seed` and `labels`.

    It does not depend on other draws, so the prompts of a smaller run are a prefix of those of a larger run.
    """
    stream_name = "/".join(map(str, (seed, *labels)))
    digest = hashlib.sha256(stream_name.encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16]))

"""Logit contrasts between sets of words (Eq. 7 and Appendix C.2)."""

import numpy as np

from graphicl.common.arrays import Bools, Floats


def compute_contrast(logits: Floats, positive_mask: Bools, negative_mask: Bools) -> Floats:
    """Return the mean logit of one set of words minus the mean logit of another (Eq. 7).

    Args:
        logits: [..., word].
        positive_mask: [word], the first set.
        negative_mask: [word], the second set.

    Returns:
        The contrast, of shape [...]. It is NaN if either set is empty.
    """
    if not (positive_mask.any() and negative_mask.any()):
        return np.full(logits.shape[:-1], np.nan)
    positive_mean = logits[..., positive_mask].mean(axis=-1, dtype=float)
    negative_mean = logits[..., negative_mask].mean(axis=-1, dtype=float)
    contrast: Floats = positive_mean - negative_mean
    return contrast


def standardise_logits(logits: Floats) -> Floats:
    """Return [..., word] logits with mean 0 and standard deviation 1 over the words, which removes the temperature."""
    centred = logits - logits.mean(axis=-1, keepdims=True, dtype=float)
    standardised: Floats = centred / np.maximum(centred.std(axis=-1, keepdims=True), 1e-6)
    return standardised

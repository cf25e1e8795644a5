"""The table and figure of the patch effect by layer."""

import numpy as np
import pandas as pd

from graphicl.estimators.patching import patch_effect
from graphicl.figures import BLUE, GREEN, GREY, PURPLE, Drawing, Tables, add_shared_legend, panels


def tabulate_patches(patching: pd.DataFrame) -> Tables:
    """Return the table "patching": each layer's effect with its interval, and its mean seen and held-out contrasts."""
    table = patching.groupby(["layer", "block"])[["seen", "held_out"]].mean().reset_index()
    effects = [patch_effect(patching, layer) for layer in table["layer"]]
    low, high = np.array([effect.interval or (np.nan, np.nan) for effect in effects]).T
    return {"patching": table.assign(effect=[effect.value for effect in effects], low=low, high=high)}


def draw_patching(patching: pd.DataFrame) -> Drawing:
    """Plot the patch effect (left) and the seen and held-out contrasts (right) against the layer."""
    figure, ((effect_panel, contrast_panel),) = panels(1, 2, 4, 2.6, wspace=0.25)
    layers = patching["layer"]
    effect_panel.fill_between(layers, patching["low"], patching["high"], color=BLUE, alpha=0.2, linewidth=0)
    effect_panel.plot(layers, patching["effect"], "o-", color=BLUE, markersize=3, label="patch effect")
    contrast_panel.plot(layers, patching["seen"], "s-", color=GREEN, markersize=3, label="seen edges")
    contrast_panel.plot(layers, patching["held_out"], "^-", color=PURPLE, markersize=3, label="held-out edges")
    for panel, y_label, reference_value in (
        (effect_panel, "effect (Eq. 8)", 1),
        (contrast_panel, "logit contrast (Eq. 7)", 0),
    ):
        panel.axhline(reference_value, color=GREY, linewidth=0.6)
        panel.set(xlabel="layer, on the paper's scale of 32", ylabel=y_label)
    add_shared_legend(figure)
    caption = (
        "Left: the share of the clean prompt's preference that a final-position patch restores, with its 95% interval. "
        "Right: the patched logits of the clean graph's neighbours whose edge the corrupt prompt "
        "did and did not show."
    )
    return Drawing("Patching by layer", caption, figure)

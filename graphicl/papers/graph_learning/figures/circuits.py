"""Tables and figures of head ablation, and of each head's attention scores and patch effect."""

import numpy as np
import pandas as pd

from graphicl.figures import Drawing, Tables, panels
from graphicl.papers.graph_learning.figures.graphs import draw_strip_plot


def draw_ablation(ablation: pd.DataFrame) -> Drawing:
    """Plot each walk's late accuracy in the intact model and with each kind of head zeroed."""
    caption = "Late accuracy with one head in 32 zeroed. Each line is a walk, with its own draw of random heads."
    labels = {"none": "intact", "random": "random", "induction": "induction", "previous_token": "previous-token"}
    return draw_strip_plot("Ablating heads", caption, ablation, labels, "accuracy")


def tabulate_heads(head_patching: pd.DataFrame) -> Tables:
    """Return the table "heads": each head's attention scores, and its patch effect as a ratio of means over pairs."""
    means = head_patching.drop(columns="pair").groupby(["block", "head"]).mean().reset_index()
    return {"heads": means.assign(effect=means["moved"] / means["gap"]).drop(columns=["moved", "gap"])}


def draw_heads(heads: pd.DataFrame) -> Drawing:
    """Plot heatmaps, by block and head, of the induction score, the previous-token score and the patch effect."""
    titles = {"induction": "induction score", "previous_token": "previous-token score", "effect": "patch effect"}
    figure, (axes,) = panels(1, len(titles), 3, 3, wspace=0.25)
    for panel, (column, title) in zip(axes, titles.items(), strict=True):
        values_by_block = heads.pivot_table(index="block", columns="head", values=column, dropna=False)
        # A hybrid model has blocks without attention heads, which get empty rows.
        heatmap = values_by_block.reindex(range(heads["block"].max() + 1)).to_numpy()
        max_magnitude = np.nanmax(np.abs(heatmap))
        colour_scale = {"cmap": "RdBu", "vmin": -max_magnitude} if column == "effect" else {"cmap": "Blues", "vmin": 0}
        image = panel.imshow(heatmap, vmax=max_magnitude, origin="lower", aspect="auto", **colour_scale)
        figure.colorbar(image, ax=panel)
        panel.set(title=title, xlabel="head")
    axes[0].set_ylabel("block")
    caption = (
        "Each head's attention on repeated random text, and the effect of patching its output at the final position "
        "from the clean prompt into the corrupt one."
    )
    return Drawing("Head scores and head patching", caption, figure)

"""The table and figure of the steering effect by layer and strength."""

import pandas as pd

from graphicl.figures import Drawing, Tables, panels
from graphicl.measuring import Study
from graphicl.papers.graph_learning.estimators.steering import ALL_FOLDS
from graphicl.papers.graph_learning.figures.graphs import add_graph_names, get_graph_names


def tabulate_steering(steering: pd.DataFrame, study: Study) -> Tables:
    """Return the table "steering": the effect and the mean contrasts for each direction, vector, α and layer."""
    rows = steering[(steering["fold"] == ALL_FOLDS) & (steering["vector"] != "patch")]
    columns = ["source", "target", "edited", "seen", "held_out"]
    means = rows.groupby(["towards", "vector", "alpha", "layer"], observed=True)[columns].mean()
    effect = (means["edited"] - means["source"]) / (means["target"] - means["source"])
    table = means[["seen", "held_out"]].assign(effect=effect).reset_index()
    return {"steering": add_graph_names(table, study, "towards")}


def draw_steering(steering: pd.DataFrame) -> Drawing:
    """Plot heatmaps of the effect by α and layer, for the real vector in both directions and for the two controls."""
    names = get_graph_names(steering, "towards")
    conditions = [("real", "grid"), ("real", "ring"), ("random", "grid"), ("shuffled", "grid")]
    figure, (axes,) = panels(1, len(conditions), 2.65, 2.4, sharey=True)
    colour_limit = max(steering["effect"].abs().max(), 1e-6)
    for panel, (vector, towards) in zip(axes, conditions, strict=True):
        rows = steering[(steering["vector"] == vector) & (steering["towards"] == towards)]
        heatmap = rows.pivot_table(index="alpha", columns="layer", values="effect", dropna=False)
        image = panel.imshow(heatmap, cmap="RdBu", vmin=-colour_limit, vmax=colour_limit, origin="lower", aspect="auto")
        panel.set_xticks(range(len(heatmap.columns)), map(str, heatmap.columns))
        panel.set_yticks(range(len(heatmap)), [f"{alpha:g}" for alpha in heatmap.index])
        panel.set(title=f"{vector} vector,\ntowards {names[towards]}", xlabel="layer")
    axes[0].set_ylabel("α")
    figure.colorbar(image, ax=list(axes), label="effect", fraction=0.06, pad=0.02)
    caption = (
        "The effect of adding α times the {grid}-minus-{ring} vector to {ring} prompts, and of taking it from {grid} "
        "prompts, beside the two controls on the same colour scale."
    ).format(**names)
    return Drawing("Steering by layer and strength", caption, figure)

"""Adapts a result to its profile: it renames the graphs, and hides a paper's value that is not comparable."""

import re

from graphicl.papers.graph_learning.tasks.sections import Graphs
from graphicl.profile import Profile
from graphicl.results import Result

_PAPER_TRAINING_ROW_COUNT = 1349  # In each vocabulary of the published data.


def apply_graph_names(result: Result, profile: Profile) -> Result:
    """Return `result` with "grid" and "ring" replaced by the profile's graph names in its parameters and statement.

    The paper's value is removed unless the profile's graphs are the paper's.
    """
    graphs: Graphs = profile.graphs
    if graphs.has_paper_graphs and all(key == name for key, name in graphs.names.items()):
        return result

    def replace_names(text: str) -> str:
        """Return `text` with the words "grid" and "ring" replaced by the profile's names for its graphs."""
        return re.sub(r"\b(grid|ring)\b", lambda match: graphs.names[match[0]], text)

    params = {key: replace_names(value) if isinstance(value, str) else value for key, value in result.params.items()}
    statement = replace_names(result.statement)
    paper_value = result.paper if graphs.has_paper_graphs else None
    return result.model_copy(update={"params": params, "statement": statement, "paper": paper_value})


def hide_incomparable_gap(result: Result, profile: Profile) -> Result:
    """Apply `apply_graph_names`, and remove the paper's AIC or BIC gap unless the training rows are like the paper's.

    A gap is proportional to the number of rows, and grows when a window averages out their noise. It is therefore
    comparable only with a window of 1 and a row count within a factor of 1.5 of the paper's.
    """
    result = apply_graph_names(result, profile)
    sizes = profile.behaviour
    row_count = len(sizes.mixture_ratios) * sizes.training_walks * len(sizes.lengths)
    is_comparable = sizes.window == 1 and 2 / 3 <= row_count / _PAPER_TRAINING_ROW_COUNT <= 3 / 2
    return result if is_comparable else result.model_copy(update={"paper": None})

"""The graph-learning paper's Llama-3.1-8B measurements, read from a clone of the authors' repository."""

import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich.console import Console

from graphicl.errors import SetupError
from graphicl.measuring import ModelInfo, Study
from graphicl.papers.graph_learning.estimators.class_means import ClassMeans, Labelling
from graphicl.papers.graph_learning.experiments.behaviour import belief_fits
from graphicl.papers.graph_learning.tasks.graphs import GRAPHS, compute_chance_accuracy, compute_complexity
from graphicl.papers.graph_learning.vocabulary import VOCABULARIES, build_labelled_graphs
from graphicl.profile import load_profile
from graphicl.registry import register_source
from graphicl.sources import Settings, Store, compute_digest, open_source_study

SOURCE_PREFIX = "published:"
CLONE_COMMAND = "git clone https://github.com/katharinekowalyshyn/incontext-bayesians"
_ACCURACY_PATHS = {
    vocabulary: f"src/initial_experiments/results/vocabulary_tl/{vocabulary}.json" for vocabulary in VOCABULARIES
}
# The directories and paths of the class means are keyed by mixture ratio. None is the structureless sequence.
_CLASS_MEAN_DIRECTORIES: dict[float | None, str] = {
    None: "all_graphs/uniform",
    0.0: "all_graphs/grid",
    **{percent / 100: f"mix_grid{100 - percent}_ring{percent}" for percent in range(20, 90, 10)},
    1.0: "all_graphs/ring",
}
_CLASS_MEAN_PATHS = {
    ratio: f"src/secondary_experiments/results/{directory}/pca_{Path(directory).name}.npz"
    for ratio, directory in _CLASS_MEAN_DIRECTORIES.items()
}


@register_source(SOURCE_PREFIX, "the Llama-3.1-8B data that Kowalyshyn et al. published")
def open_published(name: str, settings: Settings, store: Store, console: Console | None) -> Study:
    """Return a study whose behaviour and geometry experiments read the published data.

    There is no model, so all other experiments are not applicable.

    Args:
        name: "published:" followed by the directory of the clone.
        settings: The run's settings. Only the seed is used, since the profile is always "paper".
        store: Where the curve fits are cached.
        console: Where progress is shown, if anywhere.

    Raises:
        SetupError: If a data file cannot be read.
    """
    directory = Path(name.removeprefix(SOURCE_PREFIX)).expanduser()
    data_paths = [*_ACCURACY_PATHS.values(), *_CLASS_MEAN_PATHS.values()]
    with _convert_read_errors(directory):
        revision = compute_digest([np.fromfile(directory / path, np.uint8) for path in data_paths])
    info = ModelInfo(name, revision[:16], "published data", {"numpy": np.__version__}, directory=directory)
    experiments: dict[str, Callable[..., Any]] = {
        "learning": _load_learning,
        "behaviour": partial(_load_behaviour, directory),
        "belief_fits": belief_fits,
        "geometry": partial(_load_geometry, directory),
    }
    reason = "the authors published no data for it"
    study = open_source_study(info, load_profile("paper"), settings.seed, store, console, experiments, reason)
    study.add_deviation("The accuracy lists carry no walk ids, so intervals resample within each list")
    study.add_deviation("The class means are pooled, for one labelling, so geometry has estimates and no intervals")
    return study


def _load_learning(study: Study) -> pd.DataFrame:
    """Return the `learning` table: the pure walks of the `behaviour` table at its longest length."""
    table = study.behaviour("disjoint")
    is_pure = table["mixture_ratio"].isin([0, 1])
    is_longest = table["length"] == table["length"].max()
    return pd.DataFrame(table.loc[is_pure & is_longest, ["graph", "walk", "accuracy", "chance"]])


def _load_behaviour(directory: Path, study: Study, vocabulary: str) -> pd.DataFrame:
    """Return the `behaviour` table of `vocabulary`, read from the clone in `directory`."""
    path = directory / _ACCURACY_PATHS[vocabulary]
    graphs = build_labelled_graphs(study.profile, vocabulary, {}).by_name
    rows = []
    with _convert_read_errors(path):
        for ratio, accuracies_by_graph in json.loads(path.read_bytes()).items():
            for graph in GRAPHS:
                accuracies_by_length = accuracies_by_graph.get(graph) or {}
                training_count = round(max(map(len, accuracies_by_length.values()), default=0) / 2)
                for length, accuracies in accuracies_by_length.items():
                    stratum = f"{ratio} {graph} {length}"
                    rows += [
                        (float(ratio), walk, walk < training_count, int(length), graph, float(accuracy), stratum)
                        for walk, accuracy in enumerate(accuracies)
                    ]
    table = pd.DataFrame(rows, columns=["mixture_ratio", "walk", "training", "length", "graph", "accuracy", "stratum"])
    return table.assign(
        complexity=table["graph"].map({graph: compute_complexity(edges) for graph, edges in graphs.items()}),
        chance=table["graph"].map({graph: compute_chance_accuracy(edges) for graph, edges in graphs.items()}),
        into_segment=(table["length"] - 1) % study.profile.behaviour.segment + 1,
    )


def _load_geometry(directory: Path, study: Study) -> list[Labelling]:
    """Return the result of `geometry` for the paper's labelling, read from the clone in `directory`."""

    def load_class_means(ratio: float | None, length: int) -> ClassMeans:
        path = directory / _CLASS_MEAN_PATHS[ratio]
        with _convert_read_errors(path), np.load(path) as archive:
            means = archive[f"class_means_T{length}"].astype(float)
            is_present = archive[f"present_T{length}"].astype(float)
            return ClassMeans(means, is_present)

    labelled_graphs = build_labelled_graphs(study.profile, "closed", {})
    ratios = [ratio for ratio in _CLASS_MEAN_PATHS if ratio is not None]
    walk_means = {(ratio, length): load_class_means(ratio, length) for ratio in ratios for length in (200, 400, 1400)}
    structureless_means = load_class_means(None, 1400)
    return [Labelling(labelled_graphs.words, labelled_graphs.by_name, walk_means, structureless_means, {})]


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    """Convert the errors that missing or malformed data at `path` causes into a SetupError."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise SetupError(
            f"Cannot read the published data at {path} ({error}). Pass the directory created by: {CLONE_COMMAND}"
        ) from error

"""Loading and validation of profiles, including user-defined graphs and tasks."""

import cProfile
import pstats
import string
import tomllib

import pytest

import graphicl
from graphicl.errors import SetupError
from graphicl.papers.graph_learning.tasks.graph_spec import GraphSpec
from graphicl.profile import load_profile
from graphicl.report.output_directory import read_run
from graphicl.report.schema import Report
from tests.helpers.cli import run_cli

TASK_TOML = """
[tasks.custom]
shape = "circle"
concepts = ["cow", "cat", "dog", "fox"]
templates = ["After {entity} is"]
answers = {cow = "cat", cat = "dog", dog = "fox", fox = "cow"}
"""


def load_toml_profile(tmp_path, text, **write_options):
    """Write `text` to custom.toml in `tmp_path`, and load it as a profile."""
    (tmp_path / "custom.toml").write_text(text, **write_options)
    return load_profile(str(tmp_path / "custom.toml"))


def test_file_overrides_its_base_profile_key_by_key(tmp_path):
    profile = load_toml_profile(
        tmp_path, 'extends = "paper"\r\n[patching]\r\npairs = 7\r\nlayers = [30, 14]', encoding="utf-8-sig"
    )
    assert profile.name == "custom.toml"
    assert profile.patching.pairs == 7
    assert profile.patching.length == 1400
    assert profile.patching.layers == [14, 30]
    assert load_toml_profile(tmp_path, "format = 1").behaviour == load_profile("quick").behaviour


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[patching]\npiars = 3", "at patching.piars: there is no such key. The nearest is `pairs`"),
        ("[behavior]\nwalks = 3", "at behavior: there is no such key. The nearest is `behaviour`"),
        ("[graphs.ring]\nedge = []", "at graphs.ring.edge: there is no such key. The nearest is `edges`"),
        ('[patching]\npairs = "3"', "at patching.pairs: Input should be a valid integer, not '3'"),
        ("[patching]\nlayers = [3, 40]", "at patching.layers, item 2: Input should be less than or equal to 31"),
        ("[patching]\npairs = 1_000_000", "less than or equal to 100000"),
        ("[patching]\npairs = 100_000\nlength = 30_000", "the limit is 1,000,000,000"),
        ("[steering]\nalphas = [nan]", "finite"),
        ("[behaviour]\nwalks = 3", "at behaviour: `walks` (3) must exceed `training_walks`"),
        ("[geometry]\nmixture_ratios = [0, 0.5]", "Include 0 and 1"),
        (
            "[graphs.ring]\nedges = [[0, 1], [1, 2], [3, 4], [4, 5]]",
            "at graphs.ring: the graph is disconnected: no path leads from node 0 to node 3",
        ),
        ("[graphs.ring]\nedges = [[0, 1], [1, 2], [2, 3], [3, 4], [4, 4]]", "node 4 is joined to itself"),
        ('[graphs.ring]\ngenerator = "circle"', "no generator 'circle'"),
        ('[graphs.ring]\ngenerator = "cycle_graph"', "Mend `arguments`"),
        ('[graphs.ring]\ngenerator = "hypercube_graph"\narguments = [64]', "more than 256 nodes"),
        ('[graphs.ring]\ngenerator = "navigable_small_world_graph"\narguments = [256]', "more than 256 nodes"),
        ('[graphs.ring]\ngenerator = "connected_caveman_graph"\narguments = [256, 256]', "more than 256 nodes"),
        ('[graphs.ring]\ngenerator = "cycle_graph"\narguments = ["8"]', "arguments, item 1: an argument is a number"),
        ('[graphs.grid]\ngenerator = "grid_2d_graph"\narguments = [20, 20]', "400 nodes"),
        (
            '[graphs.grid]\ngenerator = "grid_2d_graph"\narguments = [5, 5]',
            "at words: `grid` has 16 words for 25 nodes. Add 9",
        ),
        ('[words]\ndisjoint = ["a", "b", "a"]', "at words.disjoint: 'a' is listed twice"),
        ('[geometry]\nblocks = "every"', 'at geometry.blocks: give "all" or a list'),
        (TASK_TOML.replace("circle", "ring"), "at tasks.custom.shape: Input should be 'circle' or 'line'"),
        (
            TASK_TOML.replace("templates", "template"),
            "at tasks.custom.template: there is no such key. The nearest is `templates`",
        ),
        (TASK_TOML.replace("shape = ", "# "), "at tasks.custom.shape: this key is missing"),
        (TASK_TOML.replace("{entity}", "{}"), "at tasks.custom.templates, item 1: 'After {} is' has no {entity}"),
        (TASK_TOML.replace('"dog", "fox"]', '"Cat", "fox"]'), "at tasks.custom.concepts: 'Cat' is listed twice"),
        (TASK_TOML.replace('fox = "cow"', 'fox = "hen"'), "at tasks.custom.answers: the answer to 'fox' is 'hen'"),
        (TASK_TOML.replace('fox = "cow"', 'fox = "cat"'), "at tasks.custom.answers: nothing has the answer 'cow'"),
        (TASK_TOML.replace("tasks.custom", "tasks.months"), "at tasks: 'months' is one of graphicl's tasks"),
        (TASK_TOML.replace("tasks.custom", 'tasks."a/b"'), "at tasks: 'a/b' cannot name a task"),
        ('extends = "fast"', "at `extends`"),
        ("", "is empty"),
        ("format = 2", "at format"),
        ("[patching]\npairs = ", "end of document"),
        ("patching = 3", "at patching"),
    ],
)
def test_validation_error_names_the_file_and_location(tmp_path, text, message):
    with pytest.raises(SetupError) as error_info:
        load_toml_profile(tmp_path, text)
    assert message in str(error_info.value)
    assert "custom.toml" in str(error_info.value)


CUSTOM_GRAPHS_TOML = """
extends = "smoke"
[graphs.grid]
generator = "wheel_graph"
arguments = [12]
[graphs.ring]
edges = [[0, 2], [2, 4], [4, 6], [6, 1], [1, 3], [3, 5], [5, 7], [7, 0]]
"""


@pytest.mark.slow
def test_custom_graphs_run_and_are_named_in_results(tmp_path):
    load_toml_profile(tmp_path, CUSTOM_GRAPHS_TOML)
    study = graphicl.load("reference:copier", profile=str(tmp_path / "custom.toml"), store=tmp_path)
    table = study.behaviour("overlap")
    assert table.groupby("graph")["complexity"].first().to_dict() == {"grid": 22 * 4, "ring": 8 * 3}
    run_cli("check", "--model=reference:copier", "--profile=custom.toml", "--store=.", "--save-baseline", cwd=tmp_path)
    results = Report.read(tmp_path / "reports/runs/reference--copier/report.json").results_by_label
    assert results["patching.rises-with-depth"].verdict == "supported"
    assert "other graphs" in results["behaviour.ring-first[disjoint]"].reason
    assert {"behaviour.learns-graph[wheel]", "geometry.both-graphs[second-graph]"} <= set(results)
    assert {"behaviour.transition-shifts[overlap,wheel tokens]", "manifold.isometry[grid]"} <= set(results)
    assert {result.id.partition(".")[0] for result in results.values() if result.paper is not None} == {"manifold"}
    tables = read_run(tmp_path / "reports/runs/reference--copier")[1].tables
    for table_name in ("edges", "steering", "accuracy-overlap"):
        assert set(tables[table_name]["graph_name"]) == {"wheel", "second-graph"}


@pytest.mark.parametrize(
    ("graphs_toml", "expected_names", "is_paper_pair"),
    [
        ('grid = {generator = "cycle_graph", arguments = [9]}', ["cycle", "ring"], False),
        ('grid = {generator = "grid_2d_graph", arguments = [4, 4, true], name = "torus"}', ["torus", "ring"], False),
        ('ring = {generator = "circulant_graph", arguments = [16, [1]]}', ["grid", "ring"], True),
        (
            'grid = {generator = "path_graph", arguments = [9]}\nring = {generator = "path_graph", arguments = [7]}',
            ["path-1", "path-2"],
            False,
        ),
    ],
)
def test_graph_name_is_explicit_or_derived_from_its_generator(tmp_path, graphs_toml, expected_names, is_paper_pair):
    graphs = load_toml_profile(tmp_path, f"[graphs]\n{graphs_toml}").graphs
    assert list(graphs.names.values()) == expected_names
    assert graphs.has_paper_graphs == is_paper_pair


@pytest.mark.parametrize(
    ("generator", "arguments", "node_count", "edge_count"),
    [
        ("grid_2d_graph", "[4, 4, true]", 16, 32),
        ("grid_graph", "[[3, 4], [true, false]]", 12, 21),
        ("circulant_graph", "[16, [1, 2]]", 16, 32),
        ("complete_bipartite_graph", "[3, 5]", 8, 15),
        ("gnm_random_graph", "[20, 60]", 20, 60),
        ("complete_graph", "[256]", 256, 32640),
    ],
)
def test_graph_generator_builds_the_expected_nodes_and_edges(generator, arguments, node_count, edge_count):
    settings = tomllib.loads(f'generator = "{generator}"\narguments = {arguments}')
    adjacency = GraphSpec.model_validate(settings).build_adjacency()
    assert len(adjacency) == node_count
    assert adjacency.sum() // 2 == edge_count


@pytest.mark.parametrize(
    ("text", "label", "reason"),
    [
        ("[geometry]\nlengths = [2, 3]\nwindow = 2", "geometry.both-graphs[grid]", "Raise geometry.window"),
        ('[graphs.grid]\ngenerator = "cycle_graph"\narguments = [16]', "steering.reverses", "two graphs are the same"),
    ],
)
@pytest.mark.slow
def test_degenerate_profile_reports_a_reason_instead_of_an_error(tmp_path, shared_store, text, label, reason):
    load_toml_profile(tmp_path, f'extends = "smoke"\n{text}')
    options = ["--model=reference:copier", "--profile=custom.toml", f"--store={shared_store}", "--save-baseline"]
    run_cli("check", *options, cwd=tmp_path)
    report = Report.read(tmp_path / "reports/runs/reference--copier/report.json")
    assert "error" not in report.verdict_counts
    assert reason in report.results_by_label[label].reason


def test_graph_generation_preserves_the_callers_profiler():
    with cProfile.Profile() as profiler:
        load_profile({"graphs": {"ring": {"generator": "cycle_graph", "arguments": [11]}}})
        string.capwords("afterwards")
    assert "capwords" in pstats.Stats(profiler).get_stats_profile().func_profiles

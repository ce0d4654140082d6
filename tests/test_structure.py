"""Imports follow the layer order and form no cycle, and each method is self-contained."""

import ast
import re
import shutil
import sys
from graphlib import TopologicalSorter
from itertools import chain

import pytest

from tests.support import NO_TEST_SPLIT, ROOT, make_train_arguments, run_process

LAYERS = ["kernels", "core", "cluster", "launch"]
MODULE_PATHS = {
    ".".join(["greyreid", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): path
    for layer in LAYERS
    for path in (ROOT / layer).rglob("*.py")
}
# The only modules that import by a computed name. They load plugins, lazy exports and runtimes.
DYNAMIC_IMPORTERS = {
    "greyreid.core.config.registry",
    "greyreid.core.inference.runtimes",
    "greyreid.core.runtime.lazy",
}


def find_imports(source):
    """Yield each module that `source` refers to: in functions, annotations and strings too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports must be absolute"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULE_PATHS else node.module
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            module = node.value.partition(":")[0]
            if module in MODULE_PATHS:
                yield module


IMPORTS = {name: set(find_imports(path.read_text())) for name, path in MODULE_PATHS.items()}


def test_find_imports_includes_deferred_imports():
    source = (
        "if TYPE_CHECKING:\n    from greyreid import cluster\n"
        "def load():\n    import ray\n"
        "ENTRY = 'greyreid.launch.cli:main'"
    )
    assert set(find_imports(source)) == {"greyreid.cluster", "ray", "greyreid.launch.cli"}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    forbidden = ["benchmarks", "tests", "tools"]
    forbidden += [f"greyreid.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    if layer in ("kernels", "core"):
        forbidden += ["deepspeed", "ray", "mlflow"]
    prefixes = tuple(f"{name}." for name in forbidden)
    violations = [
        (name, imported)
        for name in IMPORTS
        if name.split(".")[1] == layer
        for imported in IMPORTS[name]
        if f"{imported}.".startswith(prefixes)
    ]
    assert not violations


@pytest.mark.parametrize("depth", [3, None], ids=["packages", "modules"])
def test_import_graph_has_no_cycle(depth):
    def get_group(name):
        return ".".join(name.split(".")[:depth])

    graph = {}
    for name, imported in IMPORTS.items():
        group = get_group(name)
        graph.setdefault(group, set()).update(set(map(get_group, imported)) - {group})
    order = TopologicalSorter(graph).static_order()  # Iterating raises CycleError for a cycle.
    assert set(order) == set(chain(graph, *graph.values()))


def test_only_listed_modules_import_dynamically():
    importers = {
        name
        for name, path in MODULE_PATHS.items()
        if re.search(r"\b(import_module|resolve_name|__import__)\(", path.read_text())
    }
    assert importers == DYNAMIC_IMPORTERS


def test_only_recolor_command_refers_to_color_methods():
    referrers = {
        name
        for name, path in MODULE_PATHS.items()
        if re.search("ctgan|fakes|translator|color.sensitive", path.read_text(), re.IGNORECASE)
        and not name.startswith("greyreid.core.methods.color")
    }
    assert referrers == {"greyreid.launch.commands.recolor"}


@pytest.mark.slow
def test_training_and_evaluation_work_without_color_methods(synthetic_dataset, tmp_path):
    ignore = shutil.ignore_patterns(
        "color", "ctgan*.yaml", "color-sensitive*.yaml", "recolor.py", "*.pyc"
    )
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, tmp_path / "greyreid" / layer, ignore=ignore)
    (tmp_path / "greyreid" / "__init__.py").touch()  # The copy then shadows the installed package.
    command = [sys.executable, "-m", "greyreid.launch"]
    assert "ctgan" not in run_process([*command, "recipes"], tmp_path / "recipes.log")
    arguments = make_train_arguments(synthetic_dataset, "run", NO_TEST_SPLIT)
    run_process([*command, *arguments], tmp_path / "train.log")
    assert "24 queries" in run_process(
        [*command, "eval", "run", "--data", synthetic_dataset], tmp_path / "eval.log"
    )

"""Imports go one way, and no large dependency loads before it is used."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import jfloat

PACKAGE_DIRECTORY = Path(jfloat.__file__).parent
INDEPENDENT_LAYERS = ["optim", "collectives", "checkpoint", "diagnostics"]
LAYERS = [
    *("validation", "pytrees", "float32", "arithmetic", "tiling", "jaxpr_utils", "interpreter"),
    *("sharding", "rounding", "formats", "scaled_array", "backends", "cast", "quantization"),
    *("accumulators", "matmuls", "transforms", *INDEPENDENT_LAYERS, "lm", "cli"),
]
SOURCE_PATHS = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if path != PACKAGE_DIRECTORY / "__init__.py"
}


def list_imports(module):
    """Yield the dotted name of each import, including lazy ones and those inside functions."""
    for node in ast.walk(ast.parse(SOURCE_PATHS[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports must be absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_loaded_packages(program):
    script = f"{program}; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.parametrize("module", SOURCE_PATHS)
def test_module_imports_only_lower_layers_and_public_names(module):
    layer = module.split(".")[1]
    for package, *components in (name.split(".") for name in list_imports(module)):
        assert not any(component.startswith("_") for component in components)
        if package == "jfloat" and components[0] != layer:
            assert components[0] in LAYERS[: LAYERS.index(layer)]
            assert not {components[0], layer} <= set(INDEPENDENT_LAYERS)


def test_import_graph_has_no_cycle():
    graph = {
        module: {
            name if name in SOURCE_PATHS else name.rpartition(".")[0]
            for name in list_imports(module)
        }
        for module in SOURCE_PATHS
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= SOURCE_PATHS.keys()


def test_only_cpu_backend_inspects_host():
    queries = ("default_backend", "device_count(", 'jax.devices("cpu")', "cpuinfo")
    modules = {
        module
        for module, path in SOURCE_PATHS.items()
        if any(query in path.read_text("utf-8") for query in queries) and ".cli." not in module
    }
    assert modules == {"jfloat.backends.cpu"}


def test_package_and_command_load_without_jax():
    assert not {"jax", "flax", "numpy"} & list_loaded_packages("import jfloat.cli.main")


def test_optim_loads_without_flax():
    loaded = list_loaded_packages("import jfloat; jfloat.optim.quantize_state")
    assert {"optax", "flax"} & loaded == {"optax"}


def test_every_exported_name_resolves():
    names = [getattr(jfloat, name).__name__.removeprefix("jfloat.") for name in jfloat.__all__]
    assert names == jfloat.__all__
    with pytest.raises(AttributeError, match="no attribute 'rund'"):
        jfloat.rund  # noqa: B018

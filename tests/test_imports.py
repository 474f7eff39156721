"""What may import what."""

import ast
import subprocess
import sys
from importlib.util import resolve_name

from tests.launch import ROOT, environment

PACKAGE = ROOT / "sps_triton"
# Each imports only from those before it.
LAYERS = [
    "formulas",
    "rules",
    "directions",
    "kernels",
    "backends",
    "sharding",
    "matrices",
    "engine",
    "optim",
    "targets",
    "requeue",
]
LAYERS += ["hosts", "run", "check", "cli"]
HOSTS = {"deepspeed", "accelerate", "transformers", "trl", "peft", "datasets"}
COMPILERS = {"triton", "numba", "llvmlite"}

LOADED = """
import sys, torch
before = set(sys.modules)
import sps_triton, sps_triton.cli, sps_triton.run
print(*set(sys.modules) - before)
"""


def imports():
    """Each file's layer, and the full name of each thing that it imports, inside functions too."""
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                base = []
                if isinstance(node, ast.ImportFrom):
                    base = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1])).split(
                        "."
                    )
                for alias in node.names:
                    yield f"{path.relative_to(ROOT)}:{node.lineno}", parts[1], [*base, *alias.name.split(".")]


def test_every_part_of_the_package_has_a_place_among_the_layers():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == {
        *LAYERS,
        "__init__",
    }


def test_a_layer_imports_only_from_those_before_it():
    ours = [(place, layer, name) for place, layer, name in imports() if name[0] == "sps_triton"]
    assert len(ours) > 100
    allowed = {layer: [[name] for name in LAYERS[: i + 1]] for i, layer in enumerate(LAYERS)}
    assert [(place, ".".join(name)) for place, layer, name in ours if name[1:2] not in allowed[layer]] == []


def test_only_targets_and_hosts_know_of_a_host():
    assert {layer for _, layer, name in imports() if name[0] in HOSTS} == {"targets", "hosts"}


def test_importing_loads_no_host_and_no_compiler():
    loaded = subprocess.check_output([sys.executable, "-c", LOADED], env=environment(), text=True).split()
    assert "sps_triton.optim" in loaded
    assert {name.split(".")[0] for name in loaded} & (HOSTS | COMPILERS) == set()
    # Either takes longer to import than all of this package.
    assert {"torch._dynamo", "torch.distributed.tensor"}.isdisjoint(loaded)

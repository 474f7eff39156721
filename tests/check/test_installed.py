import re
import tomllib
from importlib import metadata
from itertools import chain

import pytest
import torch

from sps_triton.check import installed
from sps_triton.cli import main
from tests.launch import ROOT


def problems(**options):
    return [
        text for kind, text in installed.check(**{"needs_deepspeed": False, **options}) if kind == "problem"
    ]


def test_the_package_declares_the_floors_that_are_checked_and_no_cap():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *chain(*project["optional-dependencies"].values())]
    assert [line for line in declared if re.search("<|==|~=", line)] == []
    assert set(map(installed.requirement, installed.FLOORS)) <= set(declared)


def test_this_environment_passes(capsys):
    assert main(["check"]) == 0
    report = capsys.readouterr().out
    for package in installed.FLOORS:
        assert re.search(rf"^ok +{package} {re.escape(metadata.version(package))}$", report, re.MULTILINE)


@pytest.mark.parametrize(
    ("package", "version", "supported"),
    [
        ("deepspeed", "0.18.3", False),
        ("deepspeed", "0.20.10+abc123", True),
        ("deepspeed", "0.21.0", True),
        ("transformers", "5.9.0", False),
        ("transformers", "5.27.9", True),
        ("transformers", "5.28.0.dev0", True),
        ("torch", "2.9.1+cu128", False),
        ("torch", "2.11.0a0+1a2b3c.nv26.01", True),
    ],
)
def test_a_version_is_judged_by_its_numbers(monkeypatch, package, version, supported):
    monkeypatch.setattr(installed, "versions", lambda: {package: version})
    expected = f"{package} {version} is too old: pip install '{installed.requirement(package)}'"
    assert problems() == ([] if supported else [expected])


def test_deepspeed_is_needed_only_for_a_config(monkeypatch):
    monkeypatch.setattr(installed, "versions", dict)
    assert problems() == []
    [problem] = problems(needs_deepspeed=True)
    assert "deepspeed is not installed" in problem


@pytest.mark.parametrize(("variable", "named"), [("PATH", "'gcc' or 'clang'"), ("CC", "/nowhere")])
def test_a_missing_c_compiler_stops_only_a_gpu_build(monkeypatch, variable, named):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, "/nowhere")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert problems() == []
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    [problem] = problems()
    assert "no C compiler" in problem and named in problem


def test_missing_python_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(installed.sysconfig, "get_path", lambda *_: str(tmp_path))
    [problem] = problems()
    assert str(tmp_path / "Python.h") in problem

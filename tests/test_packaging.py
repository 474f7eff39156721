"""The wheel, installed outside the checkout beside this environment's other packages."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from sps_triton import SPS, SPSAdam
from tests.integrations import jobs
from tests.launch import ROOT, free_port

WHERE = "import sps_triton; print(sps_triton.__file__)"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, and through the source distribution, so that no stale build/ can leak in."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "sps_triton", source / "sps_triton", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    jobs.succeed([[sys.executable, "-m", "build", "--no-isolation"]], source, jobs.job_environment())
    [built] = (source / "dist").glob("*.whl")
    return built


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", folder, wheel]
    jobs.succeed([pip], wheel.parent, jobs.job_environment())
    return folder


def test_the_wheel_holds_the_package_its_types_and_its_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        [metadata] = [archive.read(name).decode() for name in names if name.endswith("/METADATA")]
    modules = {str(path.relative_to(ROOT)) for path in (ROOT / "sps_triton").rglob("*.py")}
    assert {name for name in names if ".dist-info/" not in name} == {*modules, "sps_triton/py.typed"}
    assert any(name.endswith("/licenses/LICENSE") for name in names)
    assert "License-Expression: Apache-2.0" in metadata


def test_the_installed_wheel_trains_under_deepspeed_and_the_trainer(site, tmp_path):
    env = jobs.job_environment(PYTHONPATH=str(site))
    found = subprocess.check_output([sys.executable, "-c", WHERE], cwd=tmp_path, env=env, text=True)
    assert found.startswith(str(site))

    (tmp_path / "configs").mkdir()
    config = {"train_batch_size": 8, "optimizer": {"type": "SPS", "params": jobs.OPTIONS}}
    (tmp_path / "configs" / "sps.json").write_text(json.dumps({**config, "zero_optimization": {"stage": 2}}))
    deepspeed = ["deepspeed", "--num_gpus", 1, "--master_port", free_port(), "--module", "sps_triton.run"]

    scripts = shutil.copytree(jobs.SCRIPTS, tmp_path / "trainer")
    line = f"optimizers=(SPSAdam(model.parameters(), **{jobs.OPTIONS}), None))"
    text = (scripts / "with_trainer.py").read_text().replace("callbacks=[Pause])", line)
    (scripts / "with_trainer.py").write_text("from sps_triton import SPSAdam\n" + text)

    commands = [
        [site / "bin" / "sps-triton", "check", "configs/sps.json"],
        [*deepspeed, scripts / "with_deepspeed.py"],
        ["env", "--chdir", scripts, sys.executable, "with_trainer.py"],
    ]
    jobs.succeed(commands, tmp_path, env)
    jobs.assert_matches_one_process(jobs.reports(tmp_path, 1)[0]["sps"]["weights"], SPS)
    jobs.assert_matches_one_process(jobs.reports(scripts, 1)[0]["weights"], SPSAdam)

import json
import subprocess
import sys

import pytest

from sps_triton import SPSIMA, Teacher, run
from tests.launch import environment

SEEN = """
import json, sys, neighbour
print(json.dumps([__name__, __file__, sys.argv[1:], sys.path[0], "sps_triton" in sys.modules]))
sys.exit(7)
"""


def python(folder, *words):
    return subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment(), capture_output=True, text=True
    )


@pytest.mark.parametrize("program", [["code/train.py"], ["-m", "code_train"]], ids=["script", "module"])
def test_a_program_sees_what_it_would_under_python_itself(tmp_path, program):
    (tmp_path / "code").mkdir()
    script = tmp_path / ("code_train.py" if "-m" in program else program[0])
    script.write_text(SEEN)
    script.with_name("neighbour.py").touch()
    arguments = ["--optimizer", "adamw", "--", "-m", "--help", ""]
    plain = python(tmp_path, *program, "--local_rank=3", *arguments)
    ours = python(tmp_path, "-m", "sps_triton.run", "--local_rank=3", *program, *arguments)
    assert ours.returncode == plain.returncode == 7, ours.stderr
    assert json.loads(ours.stdout) == [*json.loads(plain.stdout)[:-1], True]


def test_a_script_with_no_trainer_does_not_quietly_keep_its_own_optimizer(tmp_path):
    (tmp_path / "train.py").write_text("import torch\ntorch.optim.AdamW([torch.zeros(1)]).step()\n")
    done = python(tmp_path, "-m", "sps_triton.run", "--optimizer", "SPSAdam", "train.py")
    assert done.returncode == 1
    assert "reaches only a Trainer, and the script steps its own AdamW" in done.stderr


def test_the_optimizers_arguments_are_read_as_in_a_deepspeed_config(monkeypatch):
    chosen = []
    monkeypatch.setattr(run, "use_optimizer", lambda rule, **options: chosen.append((rule, options)))
    monkeypatch.setattr(run, "_refuse_another_first_step", lambda _: None)
    monkeypatch.setattr(run.runpy, "run_path", lambda *_, **__: None)
    for name in ("argv", "path"):
        monkeypatch.setattr(run.sys, name, list(getattr(run.sys, name)))
    params = '{"weight_decay": "1e-2", "target": {"teacher": "some/model"}}'
    run.main(["--optimizer=sps-ima", "--optimizer-params", params, __file__])
    [(rule, options)] = chosen
    assert rule is SPSIMA and options["weight_decay"] == 0.01 and isinstance(options["target"], Teacher)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name the script"),
        (["-m"], "name the script"),
        (["--optimizer", "SPS"], "name the script"),
        (["missing.py"], "no script 'missing.py'"),
        (["--optimiser", "SPS", __file__], "unrecognized arguments: --optimiser"),
        (["--optimizer", "AdamW", __file__], "use one of SPS, SPSIMA, SPSAdam"),
        (["--optimizer-params", "{}", __file__], "needs --optimizer"),
        (["--optimizer", "SPS", "--optimizer-params", "{lr: 1}", __file__], "is not JSON"),
        (["--optimizer", "SPS", "--optimizer-params", '{"lr": 1e-4}', __file__], "Adam learning rate"),
    ],
)
def test_a_bad_command_line_stops_before_the_script_starts(capsys, words, cause):
    with pytest.raises(SystemExit) as stopped:
        run.main(words)
    assert stopped.value.code == 2
    assert cause in capsys.readouterr().err

import json

import pytest

from sps_triton.cli import main

CONFIG = {"optimizer": {"type": "SPSAdam", "params": {"eps": 1e-8}}, "zero_optimization": {"stage": 2}}
CLEAN = json.dumps(CONFIG, indent=2)
SUPPORTED = ("ok", "SPSAdam is supported with this config (ZeRO stage 2).")


@pytest.fixture
def check(tmp_path, capsys):
    def run(content):
        path = tmp_path / "ds config.json"
        if content is not None:
            content = json.dumps(content) if isinstance(content, dict) else content
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        status = main(["check", str(path)])
        lines = [
            line.split(f"{path}: ") for line in capsys.readouterr().out.splitlines() if str(path) in line
        ]
        findings = [(kind.strip(), text) for kind, text in lines]
        assert status == any(kind == "problem" for kind, _ in findings)
        return findings

    return run


@pytest.mark.parametrize(
    "text",
    [CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("1e-08", '"1e-8"'), '{"_é": "ü",' + CLEAN[1:]],
    ids=["clean", "crlf", "quoted number", "accents"],
)
def test_a_supported_config_passes(check, text):
    assert check(text) == [SUPPORTED]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("\ufeff" + CLEAN, "BOM"), ("// ours\n" + CLEAN, "line 1"), (CLEAN[:-1] + ",}", "line 11")],
    ids=["bom", "comment", "trailing comma"],
)
def test_what_only_deepspeed_reads_is_checked_and_pointed_out(check, text, cause):
    (kind, note), verdict = check(text)
    assert (kind, verdict) == ("note", SUPPORTED)
    assert "the Trainer and Accelerate need plain JSON" in note and cause in note


def with_params(**params):
    return {"optimizer": {"type": "SPSAdam", "params": params}}


BAD = {
    "No such file": None,
    "not JSON": "",
    "line 2 column 3": CLEAN.replace('"optimizer"', "“optimizer”"),
    "save it as UTF-8": CLEAN.encode("utf-16"),
    "larger than 1 MiB": CLEAN + " " * 2**20,
    "one object": "[]",
    '"optimizer" stands 2 times': '{"optimizer": {},' + CLEAN[1:],
    'did you mean "SPSAdam"': {"optimizer": {"type": "SPSAdan"}},
    "optimizer.type is ' SPSAdam'": {"optimizer": {"type": " SPSAdam"}},
    "looks like an Adam learning rate": with_params(lr=3e-4),
    "weight_decay": with_params(weight_decai=0.1),
    "warmup_max_lr": {**CONFIG, "scheduler": {"type": "WarmupDecayLR"}},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_problem_is_named(check, cause):
    [(kind, text)] = check(BAD[cause])
    assert kind == "problem" and cause in text


def test_a_key_that_may_be_the_scripts_own_is_pointed_out(check):
    (kind, note), verdict = check({**CONFIG, "use_lora": True, "tensorboard": {"enabled": True}})
    assert (kind, verdict) == ("note", SUPPORTED)
    assert note.startswith('"use_lora" is not known')


def test_each_refused_mode_has_a_line(check):
    zero = {"stage": 3, "offload_optimizer": {"device": "NVMe"}, "zenflow": {}}
    nvme, zenflow = check({**CONFIG, "zero_optimization": zero})
    assert nvme[0] == zenflow[0] == "problem"
    assert "lower case" in nvme[1] and "zenflow" in zenflow[1]


@pytest.mark.parametrize(
    ("config", "named"), [({"optimizer": {"type": "AdamW"}}, "AdamW"), ({}, "no optimizer")]
)
def test_a_config_without_our_optimizer_is_not_called_ok(check, config, named):
    [(kind, text)] = check(config)
    assert kind == "note" and f"names {named}" in text


def test_it_needs_neither_the_teacher_nor_a_gpu(check, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    params = with_params(target={"teacher": "/no/such/model"}, backend="triton")
    assert check({**CONFIG, **params}) == [SUPPORTED]

import json
import math
from dataclasses import replace

import pytest

from benchmarks.quality import distillation, drawn, teachers
from benchmarks.quality.store import OUT_OF_TIME, Store
from benchmarks.quality.sweep import best_rate
from benchmarks.quality.teachers import Recipe


@pytest.mark.parametrize("start", [2.0**-12, 2.0**-5, 2.0**3])
def test_a_sweep_ends_between_two_worse_rates(start):
    def loss_at(rate):
        return math.inf if rate > 0.5 else (math.log2(rate) + 5) ** 2

    assert best_rate(loss_at, start) == 2.0**-5


def test_a_sweep_that_always_diverges_ends():
    with pytest.raises(RuntimeError, match="diverged at every rate"):
        best_rate(lambda rate: math.inf, 1.0)


def test_a_stored_run_is_not_made_again_and_no_run_starts_out_of_time(tmp_path):
    assert Store(tmp_path / "runs.json", "source").get("a", lambda: 1.5) == 1.5
    late = Store(tmp_path / "runs.json", "source", seconds=-1)
    assert late.get("a", pytest.fail) == 1.5
    with pytest.raises(SystemExit, match=str(OUT_OF_TIME)):
        late.get("b", pytest.fail)


def test_a_run_of_another_source_is_made_again(tmp_path, capsys):
    assert Store(tmp_path / "runs.json", "old").get("a", lambda: 1.5) == 1.5
    assert Store(tmp_path / "runs.json", "new").get("a", lambda: 2.5) == 2.5
    assert "older source" in capsys.readouterr().err


def test_the_drawn_tasks_cover_each_choice_and_fit_the_budget():
    draws = list(map(drawn.draw, range(200)))
    assert draws == list(map(drawn.draw, range(200)))
    assert len({d.network.family for d in draws}) == 7
    assert len({(d.start, d.schedule) for d in draws}) == 16
    assert {1, 256} <= {d.batch for d in draws}
    assert max(d.network.seconds(d.steps, d.batch) for d in draws) < drawn.BUDGET


def test_the_distillation_command_draws_its_figure_from_any_text(tmp_path, monkeypatch, capsys):
    tiny = Recipe(width=8, layers=1, batch=4, steps=20)
    size = distillation.Size("cpu", 8, tiny, replace(tiny, steps=150))
    monkeypatch.setitem(distillation.SIZES, "cpu", size)
    monkeypatch.setattr(teachers, "TRAINED", tmp_path)
    (tmp_path / "sums.txt").write_text("".join(f"{i} + {i} = {2 * i}\n" for i in range(300)))
    distillation.main([str(tmp_path / "sums.txt"), "--results", str(tmp_path)])
    runs = json.loads((tmp_path / "distillation-sums-cpu.json").read_text())
    student = runs["SPS-Adam, default, teacher"]
    assert runs["teacher"] < student["final"] < student["validation"][0]
    assert f"| SPS-Adam, default, teacher | {student['final']:.3f} |" in capsys.readouterr().out
    assert (tmp_path / "distillation-sums-cpu.png").stat().st_size > 10_000


def test_a_text_that_is_missing_or_too_short_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="is missing"):
        distillation.main([str(tmp_path / "text.txt")])
    (tmp_path / "text.txt").write_text("too short")
    with pytest.raises(ValueError, match="pass one of more than"):
        distillation.main([str(tmp_path / "text.txt")])

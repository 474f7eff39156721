from pathlib import Path

import pytest
import torch
from datasets import Dataset, load_from_disk

from sps_triton import Column, Teacher, score
from tests import language
from tests.hosts import hosts


@pytest.fixture(scope="module")
def rows():
    return list(score(Dataset.from_list(language.rows(6)), language.teacher()))


def test_the_loss_is_the_teachers_in_either_scale(rows):
    total, count = (
        x.item() for x in language.summed_loss(language.teacher(), language.collate(language.rows(6)))
    )
    batch = language.collate(rows)
    assert Column().loss(batch).item() == pytest.approx(total / count, 1e-6)
    assert Column().loss({**batch, "num_items_in_batch": 100}).item() == pytest.approx(total / 100, 1e-6)
    transposed = torch.utils.data.default_collate([row["teacher_loss"] for row in rows])
    assert Column().loss({**batch, "teacher_loss": transposed}) == Column().loss(batch)


FORMAT_1 = Path(__file__).parent / "saved" / "format1"
"""`sps-triton score teacher data scored`, as version 0.1.0 (commit 241da7b) ran it."""


@pytest.mark.usefixtures("hosts_on_the_cpu")
def test_a_column_in_format_1_trains_as_its_teacher_does_and_knows_its_tokenizer():
    scored, taught = load_from_disk(FORMAT_1 / "scored"), Teacher(FORMAT_1 / "teacher").model
    run = hosts.train(hosts.trainer(Column(), train_dataset=scored, processing_class=language.tokenizer()))
    language.assert_same_run(run, language.plain_loop(language.model(), taught))
    with pytest.raises(ValueError, match="same ids stand for other tokens"):
        hosts.trainer(Column(), train_dataset=scored, processing_class=language.tokenizer("other")).train()


def test_format_1_is_what_scoring_still_writes():
    saved = load_from_disk(FORMAT_1 / "scored")
    again = score(Dataset.from_list(language.rows()), FORMAT_1 / "teacher")
    assert again.features == saved.features
    for new, old in zip(again["teacher_loss"], saved["teacher_loss"], strict=True):
        assert new == [old[0], pytest.approx(old[1], 1e-5), *old[2:]]


def relabelled(batch, value):
    batch["labels"][0, 3] = value
    return batch


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: relabelled(batch, -100), r"has \d+ labels where \d+ were scored"),
        (lambda batch: relabelled(batch, 47), "other labels than those that were scored"),
        (lambda batch: {"labels": batch["labels"]}, "has no such column"),
        (lambda batch: {**batch, "labels": None}, "this batch has none"),
        (lambda batch: {**batch, "teacher_loss": batch["teacher_loss"].bfloat16()}, "cast to torch.bfloat16"),
        (lambda batch: {**batch, "teacher_loss": batch["teacher_loss"] + 1}, "has format 2.*update"),
        (lambda batch: {**batch, "teacher_loss": batch["teacher_loss"][:, 1]}, "does not hold what"),
        (lambda batch: {**batch, "teacher_loss": ["text"] * 6}, "does not hold what"),
    ],
)
def test_a_column_that_does_not_fit_the_batch_is_refused(rows, change, message):
    with pytest.raises(ValueError, match=message):
        Column().loss(change(language.collate(rows)))


def with_own_losses(units):
    rows, taught = language.rows(), language.teacher()
    for row in rows:
        total, count = language.summed_loss(taught, language.collate([row]))
        row["mine"] = total.item() / (count.item() if units == "mean" else 1)
    return rows


@pytest.mark.usefixtures("hosts_on_the_cpu")
@pytest.mark.parametrize("units", ["mean", "sum"])
def test_a_plain_column_trains_as_its_teacher_does(units):
    made = hosts.trainer(Column("mine", units=units), train_dataset=Dataset.from_list(with_own_losses(units)))
    language.assert_same_run(hosts.train(made), hosts.expected("teacher"))


def test_a_plain_column_needs_its_units_and_finite_losses(rows):
    batch = {**language.collate(language.rows(3)), "mine": torch.ones(3)}
    with pytest.raises(ValueError, match='units="mean" or units="sum"'):
        Column("mine").loss(batch)
    with pytest.raises(ValueError, match="leave units out"):
        Column(units="sum").loss(language.collate(rows))
    batch["mine"][1] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        Column("mine", units="sum").loss(batch)

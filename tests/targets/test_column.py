import pytest
import torch
from datasets import Dataset

from sps_triton import Column, score
from tests import language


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


def test_format_1_stays_readable():
    batch = {"labels": torch.tensor([[9, 5, -100, 7]]), "teacher_loss": [[1, 3.0, 2, 12, 1, 48, 0]]}
    assert Column().loss(batch) == 1.5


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

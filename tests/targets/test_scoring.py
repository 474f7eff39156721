"""`score` and its command."""

import pytest
import torch
from datasets import Dataset, DatasetDict, List, Value, load_from_disk
from transformers import LlavaConfig, LlavaForConditionalGeneration

from sps_triton import Teacher, score
from sps_triton.cli import main
from sps_triton.targets.scoring import workers
from tests import language


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A teacher and a data set on disk, under names that a shell would trip over, in blocks of four."""
    monkeypatch.setattr("sps_triton.targets.scoring.job._SMALLEST_BLOCK", 4)
    teacher, data = tmp_path / "lé teacher", tmp_path / "the $data"
    language.teacher().save_pretrained(teacher)
    language.tokenizer().save_pretrained(teacher)
    Dataset.from_list(language.rows()).save_to_disk(data)
    return [str(teacher), str(data), str(tmp_path / "out put")]


def assert_scored(dataset, network=None, column="teacher_loss"):
    network = (network or language.teacher()).cpu()
    assert len(dataset)
    for row in dataset:
        example = {"input_ids": row["input_ids"], "labels": row.get("labels", row["input_ids"])}
        total, count = language.summed_loss(network, language.collate([example]))
        assert row[column][:3] == pytest.approx([1, total.item(), count.item()], 1e-5)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "t5"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_each_example_gets_its_own_sum_whatever_the_batches(kind, tokens):
    network = language.model(kind)
    assert_scored(score(Dataset.from_list(language.rows(7)), network, batch_tokens=tokens), network)


def test_a_model_that_scored_can_be_trained_next():
    network = language.model(attention_dropout=0.5).train()
    scored = score(Dataset.from_list(language.rows(3)), network)
    assert network.training and all(parameter.requires_grad for parameter in network.parameters())
    assert_scored(scored, network.eval())


def test_labels_default_to_the_unmasked_tokens():
    rows = [{"input_ids": row["input_ids"]} for row in language.rows(5)]
    plain = score(Dataset.from_list(rows), language.teacher())
    assert_scored(plain)
    padded = [
        {"input_ids": [*r["input_ids"], 0, 0], "attention_mask": [1] * len(r["input_ids"]) + [0, 0]}
        for r in rows
    ]
    found = score(Dataset.from_list(padded), language.teacher())
    torch.testing.assert_close(list(found["teacher_loss"]), list(plain["teacher_loss"]), rtol=1e-5, atol=0)


def test_packed_sequences_do_not_see_each_other():
    first, second = (row["input_ids"] for row in language.rows(2))
    apart = score(Dataset.from_dict({"input_ids": [first, second]}), language.teacher())
    packed = Dataset.from_dict(
        {"input_ids": [first + second, first], "seq_lengths": [[len(first), len(second)], [len(first)]]}
    )
    total = score(packed, language.teacher())[0]["teacher_loss"][1]
    assert total == pytest.approx(sum(row[1] for row in apart["teacher_loss"]), 1e-5)


def test_a_classifiers_label():
    network, ids = language.model("classifier"), language.rows(3)
    data = Dataset.from_list([{"input_ids": row["input_ids"], "label": i} for i, row in enumerate(ids)])
    for row in score(data, network):
        loss = network(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["label"]])).loss
        assert row["teacher_loss"][1:3] == pytest.approx([loss.item(), 1], 1e-5)


def test_an_input_that_the_teacher_takes_and_would_not_get_is_refused():
    data = Dataset.from_list([{**row, "pixel_values": [0.5]} for row in language.rows(2)])
    text = {"model_type": "llama", **language.model().config.to_diff_dict()}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    sighted = LlavaForConditionalGeneration(LlavaConfig(text_config=text, vision_config=vision))
    with pytest.raises(ValueError, match="takes the data set's pixel_values"):
        score(data, sighted)
    assert_scored(score(data, language.teacher()))


def test_splits_order_format_and_other_columns_are_kept():
    data = Dataset.from_list([{**row, "text": "é"} for row in language.rows()])
    splits = DatasetDict(
        train=data.shuffle(seed=0).with_format("torch"), test=data.select([3]), none=data.select([])
    )
    scored = score(splits, language.teacher(), column="größe")
    assert scored["train"].format["type"] == "torch"
    assert len(scored["none"]) == 0
    for name in ("train", "test"):
        assert scored[name].remove_columns("größe").to_list() == splits[name].to_list()
        assert_scored(scored[name].with_format(None), column="größe")


def test_the_command_writes_a_new_folder_and_leaves_its_input(job, tmp_path, capsys):
    before = files(tmp_path)
    assert main(["score", *job, "--tokenizer", job[0]]) == 0
    assert "20/20" in capsys.readouterr().err
    assert_scored(load_from_disk(job[2]))
    assert {path: data for path, data in files(tmp_path).items() if "out put" not in path.parts} == before
    assert len(list(tmp_path.iterdir())) == 3
    written = files(tmp_path)
    assert main(["score", *job]) == 0
    assert files(tmp_path) == written


def test_the_last_shard_to_finish_writes_the_output(job, tmp_path):
    for shard in ("2/3", "0/3", "1/3"):
        assert not (tmp_path / "out put").exists()
        assert main(["score", *job, "--shard", shard]) == 0
    assert_scored(load_from_disk(job[2]))


def test_an_interrupted_job_resumes_with_what_it_had(job, monkeypatch):
    original, calls = workers.score_rows, []

    def counted(*given):
        calls.append(None)
        if limit is not None and len(calls) > limit:
            raise KeyboardInterrupt
        return original(*given)

    monkeypatch.setattr(workers, "score_rows", counted)
    limit = 3
    with pytest.raises(KeyboardInterrupt):
        main(["score", *job, "--devices", "cpu"])
    calls, limit = [], None
    assert main(["score", *job]) == 0
    assert len(calls) == 2
    assert_scored(load_from_disk(job[2]))


def test_blocks_of_another_teacher_are_never_used(job):
    main(["score", *job, "--shard", "0/2"])
    language.model().save_pretrained(job[0])
    main(["score", *job])
    assert_scored(load_from_disk(job[2]), language.model())


def test_several_devices_share_the_work(job):
    assert main(["score", *job, "--devices", "cpu,cpu"]) == 0
    assert_scored(load_from_disk(job[2]))
    assert_scored(score(load_from_disk(job[1]), language.teacher(), devices=["cpu"] * 3))


def test_one_teacher_spread_over_devices(job, tmp_path):
    assert main(["score", *job, "--split-model"]) == 0
    assert_scored(load_from_disk(job[2]))
    spread = {
        "model.embed_tokens": "disk",
        "model.layers.0": "cpu",
        "model.layers.1": "disk",
        "lm_head": "disk",
    }
    spread.update({"model.norm": "cpu", "model.rotary_emb": "cpu"})
    teacher = Teacher(job[0], device_map=spread, offload_folder=tmp_path / "offload")
    assert_scored(score(load_from_disk(job[1]), teacher))
    assert teacher.model.lm_head.weight.is_meta


def test_what_cannot_work_is_named_and_nothing_is_lost(job, tmp_path, capsys):
    teacher, data, output = job
    Dataset.from_dict({"words": ["a"]}).save_to_disk(tmp_path / "text")
    language.tokenizer("other").save_pretrained(tmp_path / "other")
    before = files(tmp_path)
    for arguments, message in [
        ([teacher, data, data], "overlaps the input"),
        ([teacher, data, f"{data}/inside"], "overlaps the input"),
        ([teacher, data, teacher], "never overwritten"),
        ([teacher, teacher, output], "save_to_disk"),
        ([teacher, str(tmp_path / "text"), output], "--text-column"),
        ([data, data, output], "cannot be loaded"),
        ([*job, "--column", "labels"], "already has a column"),
        ([*job, "--shard", "3/3"], "from 0 to n - 1"),
        ([*job, "--batch-tokens", "0"], "at least 1"),
        ([*job, "--devices", "cuda:99"], "no device cuda:99"),
        ([*job, "--tokenizer", str(tmp_path / "other")], "another tokenizer"),
    ]:
        assert main(["score", *arguments]) == 1
        assert message in capsys.readouterr().err
    assert files(tmp_path) == before


IDS = [5, 6, 7]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Dataset.from_dict({"input_ids": []}), "no examples"),
        (Dataset.from_dict({"input_ids": [IDS]}).filter(lambda _: False), "no examples"),
        (DatasetDict(), "no examples"),
        ({"input_ids": [str(IDS)]}, "json.loads"),
        ({"input_ids": [["a", "b"]]}, "flat list of ids"),
        ({"input_ids": [[IDS]]}, "flat list of ids"),
        ({"input_ids": [[5.0, 6.5]]}, "flat list of ids"),
        ({"input_ids": IDS}, "flat list of ids"),
        ({"input_ids": [IDS, []]}, '"input_ids": []'),
        ({"input_ids": [IDS, None]}, '"input_ids": None'),
        ({"input_ids": [[5, None]]}, "[5, None]"),
        ({"input_ids": [[5, -100]]}, "[5, -100]"),
        ({"input_ids": [[5, 48]]}, "holds token 48"),
        ({"input_ids": [IDS], "labels": [str(IDS)]}, "json.loads"),
        ({"input_ids": [IDS] * 2, "labels": [IDS, None]}, '"labels": None'),
        ({"input_ids": [IDS], "labels": [[-1, 6, 7]]}, "-100 for none"),
        ({"input_ids": [IDS], "label": ["spam"]}, "one class"),
        ({"input_ids": [IDS], "label": [0.5]}, "live Teacher"),
        ({"input_ids": [IDS], "label": [1]}, '3 tokens and 1 "labels"'),
        ({"input_ids": [IDS], "attention_mask": [[1, 1]]}, '3 tokens and 2 "attention_mask"'),
        ({"input_ids": [IDS], "seq_lengths": [[2, 2]]}, '3 tokens and 4 "position_ids"'),
    ],
)
def test_data_that_cannot_be_scored_gets_a_message_and_no_output(job, tmp_path, capsys, data, message):
    (Dataset.from_dict(data) if type(data) is dict else data).save_to_disk(tmp_path / "bad")
    assert main(["score", job[0], str(tmp_path / "bad"), job[2]]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out put").exists()


def test_a_class_that_the_teacher_does_not_have_is_refused():
    with pytest.raises(ValueError, match=r"label 3.*3 classes"):
        score(Dataset.from_dict({"input_ids": [IDS], "label": [3]}), language.model("classifier"))


@pytest.mark.parametrize("mask", ["bool", "float32", "int8"])
def test_compact_types_and_masks_of_any_type(mask):
    data = Dataset.from_dict({"input_ids": [IDS], "attention_mask": [[1, 1, 1]]})
    data = data.cast_column("input_ids", List(Value("uint16"), 3))
    assert_scored(score(data.cast_column("attention_mask", List(Value(mask))), language.teacher()))


def test_an_empty_split_beside_others_is_saved_so_that_it_opens(job):
    data = load_from_disk(job[1])
    scored = score(DatasetDict(train=data, test=data.select([])), job[0], job[2])
    assert len(scored["test"]) == 0
    assert_scored(scored["train"])


def test_teachers_in_two_subfolders_are_two_jobs(job):
    for name in "ab":
        language.model(seed=ord(name)).save_pretrained(f"{job[0]}/{name}")
    data = load_from_disk(job[1])
    score(data, Teacher(job[0], subfolder="a"), job[2], shard=(0, 2))
    assert_scored(score(data, Teacher(job[0], subfolder="b"), job[2]), language.model(seed=ord("b")))

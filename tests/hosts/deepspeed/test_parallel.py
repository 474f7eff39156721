"""Pipeline, tensor and expert parallelism, each beside data parallelism, on four ranks."""

from dataclasses import replace
from itertools import chain

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.hosts.deepspeed.rounds import launch
from tests.hosts.deepspeed.runs import (
    CLASSES,
    COMPACT,
    FEATURES,
    FP32_SUMS,
    GROWING,
    OFFLOAD,
    ROWS,
    TOLERANCE,
    Case,
    assert_matches,
    assert_same,
    batch,
    criterion,
    distance,
    engine_for,
    error_of,
    my_batches,
    one_process,
    outcome,
    train,
    two_groups,
)

# With a smaller eps, Adam gives whole steps to gradients that are nothing but rounding.
MUON = Case(1, "SPSMuon", params={"eps": 1e-3, "fresh": False})
PIPELINES = {
    "muon": MUON,
    "zero0": Case(0),
    "zero1": Case(1, "SPSIMA"),
    "zero0-bf16": Case(0, precision="bf16"),
    "zero1-bf16": Case(1, precision="bf16"),
    "zero1-BF16_Optimizer": Case(1, precision="bf16", extra=FP32_SUMS),
    "zero0-fp16": Case(0, precision="fp16", extra=GROWING),
    "zero1-fp16": Case(1, precision="fp16", extra=GROWING),
}
DUAL_PIPE = Case(1, accumulation=4)
TENSORS = {f"zero{stage}": Case(stage) for stage in (0, 1, 2, 3)}
TENSORS["BF16_Optimizer"] = PIPELINES["zero1-BF16_Optimizer"]
EXPERTS = {f"zero{stage}": Case(stage) for stage in (0, 1, 2)}
EXPERTS["offload"] = Case(2, zero=OFFLOAD)
# At this model's Polyak step, bf16 alone moves one process by 5e-3. So that step is compared in fp32.
EXPERTS["polyak"] = Case(1, "SPSIMA", params={"fresh": False})
EXPERTS["BF16_Optimizer"] = Case(1, "SPSIMA", "bf16", params={"fresh": True}, extra=FP32_SUMS)
AUTO_TP = {"tensor_parallel": {"autotp_size": 2}}
AUTO_EP = {"expert_parallel": {"enabled": True, "autoep_size": 2, "use_grouped_mm": False}}


def linear(seed, inputs, outputs):
    torch.manual_seed(seed)
    return nn.Linear(inputs, outputs)


class Head(nn.Module):
    def forward(self, inputs):
        return inputs[:, :CLASSES]


def layers(tied):
    """The first layer's weight is used again near the end, on the other stage."""
    return [tied(), nn.Tanh(), linear(1, FEATURES, 11), linear(2, 11, FEATURES), nn.Tanh(), tied(), Head()]


class Tied(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(FEATURES, FEATURES, bias=False)


def whole_pipeline():
    model = nn.Sequential(*layers(Tied))
    model[5].weight = model[0].weight
    return model


def pipeline_engine(case, kind="PipelineModule"):
    from deepspeed import pipe

    specs = layers(lambda: pipe.TiedLayerSpec("t", Tied))
    model = getattr(pipe, kind)(specs, num_stages=2, loss_fn=criterion, partition_method="uniform")
    config = {**case.config(), "train_micro_batch_size_per_gpu": ROWS // 2 // case.accumulation}
    return engine_for(case, model, config=config)


def train_pipeline(engine, case, steps):
    for step in steps:
        engine.train_batch(iter(my_batches(engine, case, step)))
    result = outcome(engine)
    result["weights"] = {name.replace("tied_modules.t", "0"): w for name, w in result["weights"].items()}
    return result


def pipelined(case, kind="PipelineModule"):
    return train_pipeline(pipeline_engine(case, kind), case, range(case.steps))


def resumed_pipeline(case):
    engine = pipeline_engine(case)
    train_pipeline(engine, case, range(3))
    engine.save_checkpoint("pipeline")
    engine = pipeline_engine(case)
    engine.load_checkpoint("pipeline")
    return train_pipeline(engine, case, range(3, case.steps))


class Grid:
    """An `mpu` of two tensor-parallel by two data-parallel ranks."""

    def __init__(self):
        rank = dist.get_rank()
        tensor = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        data = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        for kind, group in (("model", tensor), ("data", data)):
            setattr(self, f"get_{kind}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{kind}_parallel_rank", lambda group=group: dist.get_rank(group))
            setattr(self, f"get_{kind}_parallel_world_size", lambda: 2)


class Megatron(nn.Module):
    """A layer split by columns and one split by rows, between layers that every rank has."""

    def __init__(self, group=None):
        super().__init__()
        self.group = group
        self.first, self.up = linear(0, FEATURES, 9), linear(1, 9, 10)
        self.down, self.last = linear(2, 10, 9).weight, linear(3, 9, CLASSES)
        if group is not None:
            for parameter, dim in ((self.up.weight, 0), (self.up.bias, 0), (self.down, 1)):
                parameter.data = parameter.data.chunk(2, dim)[dist.get_rank(group)].clone()
                parameter.tensor_model_parallel = True

    def forward(self, inputs):
        from deepspeed.module_inject.layers import ColumnParallel, RowParallel

        hidden = ColumnParallel.apply(self.group, self.first(inputs))
        return self.last(RowParallel.apply(self.group, self.up(hidden).tanh() @ self.down.T, False))


def trained(build, case, checkpoint):
    """The outcome of a run, which goes through a checkpoint if one is named."""
    engine = train(build(), case, range(3))
    if checkpoint:
        engine.save_checkpoint(checkpoint)
        engine = build()
        engine.load_checkpoint(checkpoint)
    return outcome(train(engine, case, range(3, case.steps)))


def tensor_parallel(case, checkpoint=None):
    grid = Grid()
    group = grid.get_model_parallel_group()
    result = trained(lambda: engine_for(case, Megatron(group), mpu=grid), case, checkpoint)
    for name, dim in (("up.weight", 0), ("up.bias", 0), ("down", 1)):
        parts = [torch.empty_like(result["weights"][name]) for _ in range(2)]
        dist.all_gather(parts, result["weights"][name], group=group)
        result["weights"][name] = torch.cat(parts, dim)
    return result


def unmarked():
    """The errors of `initialize` if no shard is marked, and of the first step if one is not."""
    grid = Grid()
    none, some = (Megatron(grid.get_model_parallel_group()) for _ in range(2))
    for parameter in [*none.parameters(), some.down]:
        parameter.tensor_model_parallel = False
    engine = engine_for(Case(1), some, mpu=grid)
    return error_of(engine_for, Case(1), none, mpu=grid), error_of(train, engine, Case(1))


def whole_megatron(case):
    return one_process(case, model=Megatron())


class Mixture(nn.Module):
    """Four experts, of which the gate never chooses the last. Without `ranks` it is plain torch."""

    def __init__(self, ranks=None):
        super().__init__()
        self.first, self.ranks = linear(0, FEATURES, 3), ranks
        gate = 0.1 * linear(1, 6, 4).weight.detach() + 3 * torch.eye(4, 6)
        gate[3] = -1
        experts = [linear(2 + i, 6, 6) for i in range(4)]
        if ranks is None:
            self.gate, self.experts = nn.Parameter(gate), nn.ModuleList(experts)
        else:
            from deepspeed.moe.layer import MoE

            self.moe = MoE(6, experts[0], 4, ranks, capacity_factor=4, min_capacity=0, use_rts=False)
            self.moe.deepspeed_moe.gate.wg.weight.data = gate
            for i, expert in enumerate(self.moe.deepspeed_moe.experts.deepspeed_experts):
                expert.load_state_dict(experts[2 * (dist.get_rank() % 2) + i].state_dict())
        self.last = linear(9, 6, CLASSES)

    def forward(self, inputs):
        # The first three features decide the route by a margin that no rounding can undo.
        route = nn.functional.one_hot(inputs[:, :3].argmax(1), 3).to(inputs.dtype)
        hidden = torch.cat([route, self.first(inputs).sigmoid()], 1)
        if self.ranks is not None:
            return self.last(self.moe(hidden)[0])
        share, chosen = (hidden.float() @ self.gate.float().T).softmax(1).max(1)
        assert len(chosen.unique()) > 1
        assert chosen.max() < 3
        outputs = torch.stack([expert(hidden) for expert in self.experts], 1)
        return self.last(share[:, None].to(hidden.dtype) * outputs[range(len(hidden)), chosen])


def named_groups(model):
    return [{**group, "name": str(i)} for i, group in enumerate(two_groups(model))]


def expert_parallel(case, checkpoint=None, **arguments):
    result = trained(lambda: engine_for(case, Mixture(2), named_groups, **arguments), case, checkpoint)
    weights, first = result["weights"], 2 * (dist.get_rank() % 2)
    weights["gate"] = weights.pop("moe.deepspeed_moe.gate.wg.weight")
    for name in [name for name in weights if name.startswith("moe")]:
        index, kind = name.split(".")[-2:]
        weights[f"experts.{first + int(index)}.{kind}"] = weights.pop(name)
    return result


def experts_beside_tensors():
    return error_of(expert_parallel, Case(1), mpu=Grid())


def transformer(family):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=16, num_hidden_layers=1, initializer_range=0.2, num_local_experts=4, **sizes
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    model.register_forward_pre_hook(lambda _, inputs: (3 * inputs[0]).long() % 16)
    model.register_forward_hook(lambda _, inputs, outputs: outputs.logits[:, -1, :CLASSES])
    return model


def automatic(family, case):
    """DeepSpeed renames and regroups these weights, so what the trained model computes stands for them."""
    whole = transformer(family)
    expected = one_process(case, model=whole)
    engine = train(engine_for(case, transformer(family), named_groups), case)
    result = outcome(engine)
    with torch.no_grad():
        result["weights"], expected["weights"] = ({"logits": m(batch(99)[0])} for m in (engine, whole))
    return result, expected


def multi_query():
    from transformers import GPTBigCodeConfig, GPTBigCodeForCausalLM

    model = GPTBigCodeForCausalLM(GPTBigCodeConfig(vocab_size=16, n_embd=16, n_layer=1, n_head=4))
    return error_of(engine_for, Case(0, extra=AUTO_TP), model)


@pytest.fixture(scope="module")
def results():
    pipelines = {("pipeline", name): (pipelined, case) for name, case in PIPELINES.items()}
    pipelines["dual"] = pipelined, DUAL_PIPE, "DualPipeVModule"
    pipelines["resumed", "pipeline"] = resumed_pipeline, PIPELINES["zero1-BF16_Optimizer"]
    pipelines["compact"] = error_of, pipeline_engine, Case(1, params=COMPACT)
    tensors = {("tensor", name): (tensor_parallel, case) for name, case in TENSORS.items()}
    tensors |= {("whole", name): (whole_megatron, case) for name, case in TENSORS.items()}
    tensors["compact tensors"] = tensor_parallel, Case(2, precision="bf16", params=COMPACT)
    tensors["resumed", "tensor"] = tensor_parallel, TENSORS["zero2"], "tensor"
    tensors["muon"] = error_of, tensor_parallel, MUON
    tensors["unmarked"] = (unmarked,)
    experts = {("experts", name): (expert_parallel, case) for name, case in EXPERTS.items()}
    experts["resumed", "experts"] = expert_parallel, EXPERTS["zero2"], "experts"
    for stage in (0, 2, 3):
        case = Case(stage, "SPSIMA", extra=AUTO_EP)
        experts["AutoEP", stage] = automatic, "Mixtral", case
    experts["AutoEP", "muon"] = automatic, "Mixtral", replace(MUON, stage=2, extra=AUTO_EP)
    experts["both"] = (experts_beside_tensors,)
    auto = {("AutoTP", s): (automatic, "Llama", Case(s, "SPSIMA", extra=AUTO_TP)) for s in (0, 2)}
    auto["multi-query"] = (multi_query,)
    # DeepSpeed keeps its process groups in globals, so each kind has a round of its own.
    rounds = [(4, jobs) for jobs in (pipelines, tensors, experts, auto)]
    families = ("llama", "mixtral", "gpt_bigcode")
    return launch(*rounds, imports=[f"transformers.models.{name}.modeling_{name}" for name in families])


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_with_tied_weights_matches_one_process(results, name):
    case = PIPELINES[name]
    assert_matches(results["pipeline", name], one_process(case, model=whole_pipeline()), case.precision)


def test_dual_pipe_matches_one_process(results):
    assert_matches(results["dual"], one_process(DUAL_PIPE, model=whole_pipeline()))


@pytest.mark.parametrize(
    "name", [("pipeline", "zero1-BF16_Optimizer"), ("tensor", "zero2"), ("experts", "zero2")]
)
def test_a_split_model_resumes_bit_for_bit(results, name):
    for resumed, unbroken in zip(results["resumed", name[0]], results[name], strict=True):
        assert_same(resumed, unbroken)


def test_tied_weights_that_would_be_rounded_apart_are_refused_by_initialize(results):
    for error in results["compact"]:
        assert "copies of tied_modules.t.weight" in error
        assert 'use state_dtype "float32"' in error


@pytest.mark.parametrize("name", TENSORS)
def test_tensor_parallelism_through_an_mpu_matches_one_process(results, name):
    ranks = results["tensor", name]
    assert_matches(ranks, results["whole", name][0], TENSORS[name].precision)
    assert_same(ranks[1], ranks[0])


def test_replicas_with_bfloat16_state_are_rounded_alike(results):
    ranks = results["compact tensors"]
    assert_same(ranks[1], ranks[0])
    assert distance(ranks[0], results["whole", "BF16_Optimizer"][0]) < TOLERANCE["bf16"]


def test_muon_refuses_a_matrix_that_is_cut_by_tensor_parallelism(results):
    assert all("up.weight, which is cut by tensor parallelism" in error for error in results["muon"])


def test_a_shard_that_is_not_marked_as_one_is_refused(results):
    for error in chain.from_iterable(results["unmarked"]):
        assert "down differs between the ranks" in error
        assert "tensor_model_parallel = True" in error


@pytest.mark.parametrize("name", EXPERTS)
def test_expert_parallelism_with_an_unused_expert_matches_one_process(results, name):
    case = EXPERTS[name]
    assert_matches(results["experts", name], one_process(case, model=Mixture()), case.precision)


def test_experts_under_tensor_parallelism_are_refused(results):
    assert all("experts under tensor or pipeline parallelism" in error for error in results["both"])


@pytest.mark.parametrize(
    "name", [("AutoTP", 0), ("AutoTP", 2), ("AutoEP", 0), ("AutoEP", 2), ("AutoEP", 3), ("AutoEP", "muon")]
)
def test_a_transformer_that_deepspeed_splits_matches_one_process(results, name):
    ranks, expected = zip(*results[name], strict=True)
    assert_matches(ranks, expected[0])


def test_a_weight_with_sharded_and_replicated_rows_is_refused(results):
    for error in results["multi-query"]:
        assert "AutoTP of fused multi-query attention" in error

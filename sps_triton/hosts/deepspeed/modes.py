"""Which settings of a DeepSpeed config give the weights of one process. Any other is refused."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .host import Engine
from .values import bf16_has, is_on, number, setting

UNCHECKED = "has not been checked against one process"
_ZERO = "zero_optimization"
_BF16 = """enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads
    bf16_optimizer_states"""
_OFFLOAD = """pin_memory nvme_path buffer_count buffer_size max_in_cpu pipeline_read pipeline_write fast_init
    cpuadam_cores_perc"""
# For each object of a config, the keys that are exact or have no bearing on the gradient. A key that names
# an object with no line of its own here stands for all that is in it.
KNOWN = {
    "": """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps optimizer scheduler
        managed_gradient_accumulation gradient_clipping prescale_gradients gradient_predivide_factor
        gradient_allreduce_op communication_data_type seq_parallel_communication_data_type disable_allgather
        data_parallel_size use_data_before_expert_parallelism zero_allow_untested_optimizer compile aio
        zero_force_ds_cpu_optimizer activation_checkpointing data_efficiency dataloader_drop_last autotuning
        vocabulary_size deterministic_mode disable_python_gc checkpoint datastates steps_per_print log_level
        dump_state wall_clock_breakdown memory_breakdown timers flops_profiler comms_logger tensorboard wandb
        comet csv_monitor sequence_parallel_size""",
    _ZERO: """stage contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
        allgather_partitions allgather_bucket_size allgather_sequential overlap_comm compute_grad_norm
        retain_gpu_grad_partition_until_step round_robin_gradients parameter_alignment sub_group_size
        cpu_offload cpu_offload_param cpu_offload_use_pin_memory prefetch_bucket_size max_live_parameters
        param_persistence_threshold model_persistence_threshold max_reuse_distance leaf_module
        module_granularity_threshold use_all_reduce_for_fetch_params zero_hpz_partition_size
        gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save load_from_fp32_weights
        pipeline_loading_checkpoint ignore_unused_parameters memory_efficient_linear override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory""",
    f"{_ZERO}.offload_optimizer": _OFFLOAD,
    f"{_ZERO}.offload_param": _OFFLOAD,
    "bf16": _BF16,
    "bfloat16": _BF16,
    "fp16": """enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale
        consecutive_hysteresis""",
    "torch_autocast": "enabled dtype lower_precision_safe_modules",
    "data_types": "grad_accum_dtype param_dtype buffer_dtype keep_in_fp32_modules",
    "pipeline": """stages partition seed_layers activation_checkpoint_interval use_reentrant pipe_partitioned
        grad_partitioned""",
    "tensor_parallel": """dtype autotp_size tp tensor_parallel tp_overlap_comm vocab_parallel_lm_head
        vocab_parallel_ce_backend vocab_parallel_embedding injection_policy_tuple partition_config
        preset_model keep_module_on_host""",
    "expert_parallel": """enabled autoep_size preset_model moe_layer_pattern expert_pattern router_pattern
        use_grouped_mm disable_triton_grouped_mm route_norm route_scale routed_scaling_factor score_apply
        score_func top_k top_k_attr num_experts_attr num_expert_groups num_limited_groups expert_w1 expert_w2
        expert_w3 expert_activation has_shared_experts shared_experts_pattern shared_experts_gate_pattern
        load_balance_coeff combine_impl row_weighting_impl gate_up_impl overlap_weight_grad comm_backend
        comm_num_sm comm_qp_margin comm_max_tokens_per_rank deferred_dw_flush_period async_split_plan
        deferred_dw_rows_per_expert skip_recompute_combine validate_folding_routing""",
}


def _given(value: object) -> bool:
    return value is not None


def _elsewhere(device: object) -> bool:
    return device not in (None, "none", "cpu", "nvme", "auto")


def _not_one(value: object) -> bool:
    return isinstance(number(value), int | float) and number(value) != 1


def _enables(block: object) -> bool:
    return isinstance(block, Mapping) and (is_on(block.get("enabled")) or any(map(_enables, block.values())))


class Refusal(NamedTuple):
    applies: Callable[[Any], bool]
    reason: str = UNCHECKED
    instead: str = "remove it"


_DEVICE = Refusal(_elsewhere, "is unknown", 'use "cpu" or "nvme", in lower case')
_OWN_ADAM = "runs DeepSpeed's own Adam"
_CPU = 'use "offload_optimizer": {"device": "cpu"} without it'
# The settings for which there is more to say than that they are unknown, or whose value decides.
REFUSALS = {
    f"{_ZERO}.offload_optimizer.device": _DEVICE,
    f"{_ZERO}.offload_param.device": _DEVICE,
    f"{_ZERO}.offload_optimizer.ratio": Refusal(_not_one, _OWN_ADAM, "use 1.0"),
    f"{_ZERO}.offload_optimizer.super_offload": Refusal(
        is_on, "steps some weights before the whole gradient is in reach", _CPU
    ),
    f"{_ZERO}.zenflow": Refusal(_given, _OWN_ADAM, _CPU),
    f"{_ZERO}.reflow": Refusal(_given, _OWN_ADAM, _CPU),
    f"{_ZERO}.zero_quantized_gradients": Refusal(is_on, "adds noise to the gradient's norm"),
    f"{_ZERO}.elastic_checkpoint": Refusal(
        is_on, "leaves the step size's history out of checkpoints", "use a universal checkpoint"
    ),
    "fp16.fp16_master_weights_and_grads": Refusal(is_on, _OWN_ADAM, 'use "state_dtype": "bfloat16"'),
    "compile.deepcompile": Refusal(is_on, instead="remove it, and keep engine.compile()"),
    "expert_parallel.expert_tensor_parallel_size": Refusal(_not_one),
    **dict.fromkeys(("hybrid_engine", "quantization", "hifloat8"), Refusal(_enables)),
}


def explain(what: str, reason: str = UNCHECKED, instead: str = "remove it") -> str:
    return f"The Polyak optimizers do not run with DeepSpeed's {what}, which {reason}: {instead}."


def unknown(config: Mapping[str, Any], place: str = "") -> list[str]:
    """The paths of the settings in one object that are switched on, and are neither known nor refused."""
    block = setting(config, place) if place else config
    return [
        path
        for key, value in (block.items() if isinstance(block, Mapping) else ())
        if (path := f"{place}.{key}".removeprefix(".")) not in {*KNOWN, *REFUSALS}
        and str(key).removeprefix("stage3_") not in KNOWN[place].split()
        and not str(key).startswith("_")  # a comment
        and is_on(value.get("enabled", True) if isinstance(value, Mapping) else value)
    ]


def refused_modes(config: Mapping[str, Any]) -> Iterator[str]:
    new = {path: Refusal(_given) for place in KNOWN if place for path in unknown(config, place)}
    for path, refusal in (REFUSALS | new).items():
        if refusal.applies(value := setting(config, path)):
            yield explain(path if isinstance(value, Mapping) else f"{path}={value!r}", *refusal[1:])
    zero = config.get(_ZERO)
    offloads = setting(zero, "offload_optimizer.device") in ("cpu", "nvme") or is_on(
        setting(zero, "cpu_offload")
    )
    if bf16_has(config, "bf16_master_weights_and_grads") and (
        offloads or not bf16_has(config, "bf16_optimizer_states")
    ):
        instead = "add bf16_optimizer_states, and do not offload the optimizer"
        yield explain("bf16.bf16_master_weights_and_grads in this form", _OWN_ADAM, instead)


def refuse_unknown_that_deepspeed_reads(engine: Engine) -> None:
    """Scripts keep keys of their own at a config's top. One that DeepSpeed asks for is a mode."""
    from deepspeed import DeepSpeedConfig

    class Watched(dict[str, Any]):
        def __getitem__(self, key: str) -> Any:
            if key in new:
                raise ValueError(explain(key))
            return super().__getitem__(key)

        def get(self, key: str, default: Any = None) -> Any:
            return self[key] if key in self else default  # noqa: SIM401

    if new := unknown(config := engine._config._param_dict):
        DeepSpeedConfig(Watched(config), engine.mpu)

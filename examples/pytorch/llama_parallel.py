"""The usual tensor-parallel plans for a Hugging Face Llama. Nothing here is commfuse's."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)


def parallelize(model: Any, mesh: DeviceMesh, sequence_parallel: bool = False) -> None:
    """Shards the MLPs, and the attention if the ranks can divide its heads."""
    between = Shard(1) if sequence_parallel else Replicate()
    plan: dict[str, ParallelStyle] = {
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(output_layouts=between),
    }
    if model.config.num_key_value_heads % mesh.size() == 0:
        plan |= {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan["self_attn.o_proj"] = RowwiseParallel(output_layouts=between)
    if sequence_parallel:
        plan["input_layernorm"] = SequenceParallel()
        plan["post_attention_layernorm"] = SequenceParallel()
        plan["mlp"] = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        plan["self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        )
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    if sequence_parallel:
        # The model takes its positions from the embeddings, so those stay whole.
        split = PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=between, use_local_output=True
        )
        ends = {
            "model.layers.0": split,
            "model.norm": SequenceParallel(use_local_output=True),
            "lm_head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
        }
        parallelize_module(model, mesh, ends)

"""Checkpoints with random weights under their published tensor names, and how transformers loads them."""

import itertools
import json
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from safetensors.torch import save_file

type Config = dict[str, Any]
type Shape = tuple[int, ...]
type Layout = Iterator[tuple[str, Shape]]

# Qwen3.5 keeps these in float32 whatever the type of the rest.
FLOAT32_SUFFIXES = ("linear_attn.A_log", "linear_attn.norm.weight")
# DeltaNet heads keep from about 99% down to about 60% of their state at each token.
LOG_DECAY_RANGE = (-5.0, -0.5)


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a checkpoint's weights."""

    seed: int
    config: Config
    # Lists the tensors under their published names, which are not always transformers' names in memory.
    layout: Callable[[Config], Layout]
    # A matrix has standard deviation gain / sqrt(columns). Keys are name suffixes; the default gain is 1.
    gains: dict[str, float] = field(default_factory=dict)
    shards: int = 1
    # Whether a fixture's reference also holds the hidden states and the router logits.
    intermediates: bool = False


class Stream(Protocol):
    """A source of random arrays or tensors, with the methods of numpy's generators."""

    def uniform(self, low: float, high: float, shape: Shape, /) -> Any: ...

    def normal(self, mean: float, std: float, shape: Shape, /) -> Any: ...


# Makes a stream from a recipe's seed and a hash of a tensor's name.
type StreamFactory = Callable[[tuple[int, int]], Stream]


def text_config(config: Config) -> Config:
    """The language model's settings, which a multimodal config nests."""
    return {**config, **config.get("text_config", {})}


def mlp_layout(prefix: str, hidden: int, width: int) -> Layout:
    """A gated MLP."""
    yield f"{prefix}.gate_proj.weight", (width, hidden)
    yield f"{prefix}.up_proj.weight", (width, hidden)
    yield f"{prefix}.down_proj.weight", (hidden, width)


def attention_layout(prefix: str, config: Config, head_dim: int, gated: bool = False) -> Layout:
    """The four projections of grouped-query attention. If it is gated, `q_proj` also yields the gates."""
    hidden = config["hidden_size"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    yield f"{prefix}.q_proj.weight", (2 * queries if gated else queries, hidden)
    yield f"{prefix}.k_proj.weight", (keys, hidden)
    yield f"{prefix}.v_proj.weight", (keys, hidden)
    yield f"{prefix}.o_proj.weight", (hidden, queries)


def decoder_layout(config: Config) -> Layout:
    """What every decoder has: the embedding, the norms of the residual stream and the output matrix."""
    hidden = config["hidden_size"]
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        yield f"model.layers.{layer}.input_layernorm.weight", (hidden,)
        yield f"model.layers.{layer}.post_attention_layernorm.weight", (hidden,)
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)


def qwen3_layout(config: Config) -> Layout:
    """Qwen3 and Qwen3-MoE, with each expert in tensors of its own."""
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    yield from decoder_layout(config)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        yield from attention_layout(f"{prefix}.self_attn", config, head_dim)
        yield f"{prefix}.self_attn.q_norm.weight", (head_dim,)
        yield f"{prefix}.self_attn.k_norm.weight", (head_dim,)
        if "num_experts" in config and layer not in config["mlp_only_layers"]:
            yield f"{prefix}.mlp.gate.weight", (config["num_experts"], hidden)
            for expert in range(config["num_experts"]):
                yield from mlp_layout(f"{prefix}.mlp.experts.{expert}", hidden, config["moe_intermediate_size"])
        else:
            yield from mlp_layout(f"{prefix}.mlp", hidden, config["intermediate_size"])


def granite_moe_layout(config: Config) -> Layout:
    """Granite MoE, with the experts stacked and their gate and up rows fused."""
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    yield from decoder_layout(config)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        yield from attention_layout(f"{prefix}.self_attn", config, hidden // config["num_attention_heads"])
        yield f"{prefix}.block_sparse_moe.router.layer.weight", (experts, hidden)
        yield f"{prefix}.block_sparse_moe.input_linear.weight", (experts, 2 * width, hidden)
        yield f"{prefix}.block_sparse_moe.output_linear.weight", (experts, hidden, width)


def olmoe_layout(config: Config) -> Layout:
    """OLMoE, whose query and key norms span all heads, with each expert in tensors of its own."""
    hidden = config["hidden_size"]
    head_dim = hidden // config["num_attention_heads"]
    yield from decoder_layout(config)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        yield from attention_layout(f"{prefix}.self_attn", config, head_dim)
        yield f"{prefix}.self_attn.q_norm.weight", (hidden,)
        yield f"{prefix}.self_attn.k_norm.weight", (config["num_key_value_heads"] * head_dim,)
        yield f"{prefix}.mlp.gate.weight", (config["num_experts"], hidden)
        for expert in range(config["num_experts"]):
            yield from mlp_layout(f"{prefix}.mlp.experts.{expert}", hidden, config["intermediate_size"])


def delta_net_layout(prefix: str, config: Config) -> Layout:
    """Gated DeltaNet."""
    hidden, heads, value_dim = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    values = heads * value_dim
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    yield f"{prefix}.in_proj_qkv.weight", (channels, hidden)
    yield f"{prefix}.in_proj_z.weight", (values, hidden)
    yield f"{prefix}.in_proj_a.weight", (heads, hidden)
    yield f"{prefix}.in_proj_b.weight", (heads, hidden)
    yield f"{prefix}.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"])
    yield f"{prefix}.A_log", (heads,)
    yield f"{prefix}.dt_bias", (heads,)
    yield f"{prefix}.norm.weight", (value_dim,)
    yield f"{prefix}.out_proj.weight", (hidden, values)


def qwen3_5_text_layout(config: Config) -> Layout:
    """Qwen3.5, dense or with fused experts, as a text-only export."""
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    yield from decoder_layout(config)
    for layer, layer_type in enumerate(config["layer_types"]):
        prefix = f"model.layers.{layer}"
        if layer_type == "linear_attention":
            yield from delta_net_layout(f"{prefix}.linear_attn", config)
        else:
            yield from attention_layout(f"{prefix}.self_attn", config, head_dim, gated=True)
            yield f"{prefix}.self_attn.q_norm.weight", (head_dim,)
            yield f"{prefix}.self_attn.k_norm.weight", (head_dim,)
        if "num_experts" in config:
            experts, width = config["num_experts"], config["moe_intermediate_size"]
            yield f"{prefix}.mlp.gate.weight", (experts, hidden)
            yield f"{prefix}.mlp.experts.gate_up_proj", (experts, 2 * width, hidden)
            yield f"{prefix}.mlp.experts.down_proj", (experts, hidden, width)
            yield from mlp_layout(f"{prefix}.mlp.shared_expert", hidden, config["shared_expert_intermediate_size"])
            yield f"{prefix}.mlp.shared_expert_gate.weight", (1, hidden)
        else:
            yield from mlp_layout(f"{prefix}.mlp", hidden, config["intermediate_size"])


def qwen3_5_layout(config: Config) -> Layout:
    """Qwen3.5 as published, with one tensor each to stand for the vision tower and the draft layer."""
    text = text_config(config)
    for name, shape in qwen3_5_text_layout(text):
        yield name.replace("model.", "model.language_model.", 1), shape
    yield "model.visual.merger.norm.weight", (config["vision_config"]["hidden_size"],)
    yield "mtp.norm.weight", (text["hidden_size"],)


def latent_attention_layout(prefix: str, config: Config) -> Layout:
    """Multi-head latent attention, with or without query compression."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotated, value_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    query_rank, latent_rank = config["q_lora_rank"], config["kv_lora_rank"]
    if query_rank is None:
        yield f"{prefix}.q_proj.weight", (heads * (plain + rotated), hidden)
    else:
        yield f"{prefix}.q_a_proj.weight", (query_rank, hidden)
        yield f"{prefix}.q_a_layernorm.weight", (query_rank,)
        yield f"{prefix}.q_b_proj.weight", (heads * (plain + rotated), query_rank)
    yield f"{prefix}.kv_a_proj_with_mqa.weight", (latent_rank + rotated, hidden)
    yield f"{prefix}.kv_a_layernorm.weight", (latent_rank,)
    yield f"{prefix}.kv_b_proj.weight", (heads * (plain + value_dim), latent_rank)
    yield f"{prefix}.o_proj.weight", (hidden, heads * value_dim)


def deepseek_v2_layout(config: Config) -> Layout:
    """DeepSeek-V2, with each routed expert in tensors of its own."""
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    yield from decoder_layout(config)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        yield from latent_attention_layout(f"{prefix}.self_attn", config)
        if layer >= config["first_k_dense_replace"]:
            yield f"{prefix}.mlp.gate.weight", (experts, hidden)
            for expert in range(experts):
                yield from mlp_layout(f"{prefix}.mlp.experts.{expert}", hidden, width)
            yield from mlp_layout(f"{prefix}.mlp.shared_experts", hidden, config["n_shared_experts"] * width)
        else:
            yield from mlp_layout(f"{prefix}.mlp", hidden, config["intermediate_size"])


def write_json(path: Path, value: Config) -> None:
    """Write JSON the way transformers does."""
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def draw_tensor(recipe: Recipe, streams: StreamFactory, name: str, shape: Shape) -> torch.Tensor:
    """Draw one tensor from a stream of its own, so that adding a tensor leaves the others unchanged."""
    config = text_config(recipe.config)
    random = streams((recipe.seed, zlib.crc32(name.encode())))
    if name.endswith("norm.weight"):
        zero_centred = config["model_type"].startswith("qwen3_5") and not name.endswith("linear_attn.norm.weight")
        values = random.uniform(-0.5, 0.5, shape) if zero_centred else random.uniform(0.5, 1.5, shape)
    elif name.endswith("A_log"):
        # Evenly spaced but for some noise, so that even two heads include a slow one and a fast one.
        values = torch.as_tensor(random.uniform(-0.25, 0.25, shape))
        values += torch.linspace(*LOG_DECAY_RANGE, *shape, dtype=values.dtype, device=values.device)
    elif name.endswith("dt_bias"):
        values = random.uniform(-1.0, 1.0, shape)
    else:
        gain = next((gain for suffix, gain in recipe.gains.items() if name.endswith(suffix)), 1.0)
        values = random.normal(0.0, gain / math.sqrt(shape[-1]), shape)
    dtype = "float32" if name.endswith(FLOAT32_SUFFIXES) else config.get("dtype") or config["torch_dtype"]
    return torch.as_tensor(values).to(getattr(torch, dtype)).cpu()


def write_model(recipe: Recipe, streams: StreamFactory, folder: Path) -> None:
    """Write the config, and the weights as one file or as shards and their index."""
    write_json(folder / "config.json", recipe.config)
    tensors = {name: draw_tensor(recipe, streams, name, shape) for name, shape in sorted(recipe.layout(recipe.config))}
    metadata = {"format": "pt"}
    if recipe.shards == 1:
        save_file(tensors, folder / "model.safetensors", metadata)
        return
    # Cutting by tensor count puts a boundary among one layer's experts, as in published checkpoints.
    weight_map: dict[str, str] = {}
    for number, names in enumerate(itertools.batched(tensors, math.ceil(len(tensors) / recipe.shards)), start=1):
        file = f"model-{number:05}-of-{recipe.shards:05}.safetensors"
        save_file({name: tensors[name] for name in names}, folder / file, metadata)
        weight_map |= dict.fromkeys(names, file)
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def load_model(folder: Path, **options: object) -> torch.nn.Module:
    """Load the stored weights in float32, insisting that every tensor is present and used."""
    # On a GPU, transformers would otherwise fetch kernels from the hub to replace its own definitions.
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", use_kernels=False, output_loading_info=True, **options
    )
    assert not any(problems.values()), problems
    return model.eval()

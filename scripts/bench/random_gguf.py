"""Writes GGUF files of random weights, in the shapes of `mlx bench`."""

import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np


class Shape(NamedTuple):
    architecture: str
    width: int
    layers: int
    feed_forward: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int


SHAPES = {
    "135m": Shape("llama", 576, 30, 1536, 9, 3, 64, 49152),
    "1b": Shape("llama", 2048, 16, 8192, 32, 8, 64, 128256),
    "1b-experts": Shape("qwen3moe", 1024, 24, 512, 16, 8, 64, 49152),
    "0.8b-hybrid": Shape("qwen35", 1024, 24, 3584, 8, 2, 256, 248320),
}
EXPERTS, CHOSEN_EXPERTS = 32, 8
DELTA_HEADS, DELTA_HEAD_SIZE, DELTA_TAPS, ATTENTION_INTERVAL = 16, 128, 4, 4
# Each has the same bits a weight as our format, counting scales: 16, 8.5 and 4.5.
GGUF_TYPES = {16: "BF16", 8: "Q8_0", 4: "Q4_0"}
# llama.cpp's own quantizer leaves these matrices alone.
ALWAYS_F32 = ("ssm_conv1d.weight", "ffn_gate_inp.weight")
DISTINCT_ROWS = 61
Tensors = dict[str, tuple[int, ...]]


def attention(shape: Shape) -> Tensors:
    queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
    # Qwen3.5's query projection also gives a gate.
    gated = 2 * queries if shape.architecture == "qwen35" else queries
    tensors: Tensors = {"attn_q": (gated, shape.width), "attn_output": (shape.width, queries)}
    tensors |= {name: (keys, shape.width) for name in ("attn_k", "attn_v")}
    if shape.architecture != "llama":
        tensors |= {name: (shape.head_size,) for name in ("attn_q_norm", "attn_k_norm")}
    return tensors


def delta_net(width: int) -> Tensors:
    inner = DELTA_HEADS * DELTA_HEAD_SIZE
    return {
        "attn_qkv": (3 * inner, width),
        "attn_gate": (inner, width),
        "ssm_conv1d": (3 * inner, DELTA_TAPS),
        "ssm_alpha": (DELTA_HEADS, width),
        "ssm_beta": (DELTA_HEADS, width),
        "ssm_norm": (DELTA_HEAD_SIZE,),
        "ssm_out": (width, inner),
    }


def block(shape: Shape, index: int) -> Tensors:
    width, inner, is_hybrid = shape.width, shape.feed_forward, shape.architecture == "qwen35"
    is_recurrent = is_hybrid and (index + 1) % ATTENTION_INTERVAL != 0
    weights = delta_net(width) if is_recurrent else attention(shape)
    weights |= {"attn_norm": (width,), "post_attention_norm" if is_hybrid else "ffn_norm": (width,)}
    feed_forward = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if shape.architecture == "qwen3moe":
        weights |= {f"{name}_exps": (EXPERTS, *size) for name, size in feed_forward.items()}
        weights["ffn_gate_inp"] = (EXPERTS, width)
    else:
        weights |= feed_forward
    tensors = {f"{name}.weight": size for name, size in weights.items()}
    if is_recurrent:
        tensors |= {"ssm_dt.bias": (DELTA_HEADS,), "ssm_a": (DELTA_HEADS,)}
    return {f"blk.{index}.{name}": size for name, size in tensors.items()}


def counts(shape: Shape) -> dict[str, int]:
    shared = {
        "context_length": 8192,
        "embedding_length": shape.width,
        "block_count": shape.layers,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.key_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "vocab_size": shape.vocabulary,
    }
    experts = {
        "expert_count": EXPERTS,
        "expert_used_count": CHOSEN_EXPERTS,
        "expert_feed_forward_length": shape.feed_forward,
    }
    hybrid = {
        "rope.dimension_count": shape.head_size // 4,
        "full_attention_interval": ATTENTION_INTERVAL,
        "ssm.conv_kernel": DELTA_TAPS,
        "ssm.inner_size": DELTA_HEADS * DELTA_HEAD_SIZE,
        "ssm.state_size": DELTA_HEAD_SIZE,
        "ssm.time_step_rank": DELTA_HEADS,
        "ssm.group_count": DELTA_HEADS,
    }
    return shared | {"qwen3moe": experts, "qwen35": hybrid}.get(shape.architecture, {})


def write_model(path: Path, shape: Shape, bits: int) -> None:
    kind, random = gguf.GGMLQuantizationType[GGUF_TYPES[bits]], np.random.default_rng(0)
    file = gguf.GGUFWriter(path, shape.architecture)
    file.add_tokenizer_model("none")
    file.add_layer_norm_rms_eps(1e-5)
    for key, count in counts(shape).items():
        file.add_uint32(f"{shape.architecture}.{key}", count)
    if shape.architecture == "qwen35":
        file.add_rope_dimension_sections([11, 11, 10, 0])
    tensors: Tensors = {
        "token_embd.weight": (shape.vocabulary, shape.width),
        "output_norm.weight": (shape.width,),
    }
    for index in range(shape.layers):
        tensors |= block(shape, index)
    for name, size in tensors.items():
        if len(size) == 1:
            # `ssm_a` is the logarithm of a decay.
            file.add_tensor(name, np.full(size, -1 if name.endswith("ssm_a") else 1, np.float32))
            continue
        own = gguf.GGMLQuantizationType.F32 if name.endswith(ALWAYS_F32) else kind
        rows = gguf.quantize(random.normal(0, 0.02, (DISTINCT_ROWS, size[-1])).astype(np.float32), own)
        repeated = rows[np.arange(math.prod(size[:-1])) % DISTINCT_ROWS]
        file.add_tensor(name, repeated.reshape(*size[:-1], -1), raw_dtype=own)
    for step in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file):
        step()
    file.close()

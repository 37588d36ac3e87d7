"""Writes GGUF files of random weights, in the shapes of `mlx bench`."""

import math
from pathlib import Path

import gguf
import numpy as np
from shapes import DEVIATION, Case, Shape

ARCHITECTURES = {"llama": "llama", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}
DELTA_HEADS, DELTA_HEAD_SIZE, DELTA_TAPS, ATTENTION_INTERVAL = 16, 128, 4, 4
# Each has the same bits a weight as our format, counting scales: 16, 8.5 and 4.5.
GGUF_TYPES = {None: "BF16", 8: "Q8_0", 4: "Q4_0"}
# llama.cpp's own quantizer leaves these matrices alone.
ALWAYS_F32 = ("ssm_conv1d.weight", "ffn_gate_inp.weight")
# Drawing and quantizing every row would take minutes, so a matrix repeats a few.
DISTINCT_ROWS = 61
# Tokens choose varied experts only if these two have many distinct rows.
ROUTING, DISTINCT_ROUTING_ROWS = ("token_embd.weight", "ffn_gate_inp.weight"), 1021
Tensors = dict[str, tuple[int, ...]]


def attention(shape: Shape) -> Tensors:
    queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
    # Qwen3.5's query projection also gives a gate.
    gated = 2 * queries if shape.is_hybrid else queries
    tensors: Tensors = {"attn_q": (gated, shape.width), "attn_output": (shape.width, queries)}
    tensors |= {name: (keys, shape.width) for name in ("attn_k", "attn_v")}
    if shape.model_type != "llama":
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
    width, inner, is_hybrid = shape.width, shape.feed_forward, shape.is_hybrid
    is_recurrent = is_hybrid and (index + 1) % ATTENTION_INTERVAL != 0
    weights = delta_net(width) if is_recurrent else attention(shape)
    weights |= {"attn_norm": (width,), "post_attention_norm" if is_hybrid else "ffn_norm": (width,)}
    feed_forward = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if shape.experts:
        weights |= {f"{name}_exps": (shape.experts, *size) for name, size in feed_forward.items()}
        weights["ffn_gate_inp"] = (shape.experts, width)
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
        "expert_count": shape.experts,
        "expert_used_count": shape.chosen_experts,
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
    return shared | {"qwen3moe": experts, "qwen35": hybrid}.get(ARCHITECTURES[shape.model_type], {})


def tensors(shape: Shape) -> Tensors:
    table = (shape.vocabulary, shape.width)
    sizes: Tensors = {"token_embd.weight": table, "output_norm.weight": (shape.width,)}
    if not shape.is_tied:
        sizes["output.weight"] = table
    for index in range(shape.layers):
        sizes |= block(shape, index)
    return sizes


def write_model(path: Path, case: Case) -> None:
    shape, random = case.shape, np.random.default_rng(0)
    architecture = ARCHITECTURES[shape.model_type]
    file = gguf.GGUFWriter(path, architecture)
    file.add_tokenizer_model("none")
    file.add_layer_norm_rms_eps(1e-5)
    for key, count in counts(shape).items():
        file.add_uint32(f"{architecture}.{key}", count)
    if shape.is_hybrid:
        file.add_rope_dimension_sections([11, 11, 10, 0])

    # The header comes first, so only each tensor's distinct rows are kept until it is written.
    patterns = []
    for name, size in tensors(shape).items():
        is_f32, count = len(size) == 1 or name.endswith(ALWAYS_F32), math.prod(size[:-1])
        kind = gguf.GGMLQuantizationType["F32" if is_f32 else GGUF_TYPES[case.bits]]
        if len(size) == 1:
            # `ssm_a` is the logarithm of a decay.
            values = np.full((1, *size), -1 if name.endswith("ssm_a") else 1, np.float32)
        else:
            distinct = min(count, DISTINCT_ROUTING_ROWS if name.endswith(ROUTING) else DISTINCT_ROWS)
            deviation = shape.embedding_deviation if name == "token_embd.weight" else DEVIATION
            values = random.standard_normal((distinct, size[-1]), np.float32) * deviation
        rows = gguf.quantize(values, kind).view(np.uint8)
        file.add_tensor_info(name, (*size[:-1], rows.shape[1]), rows.dtype, count * rows.shape[1], kind)
        patterns.append((rows, count))
    for step in (file.write_header_to_file, file.write_kv_data_to_file, file.write_ti_data_to_file):
        step()

    # One buffer serves every tensor, because fresh memory costs more than the copy does.
    buffer = np.empty(max(count * rows.shape[1] for rows, count in patterns), np.uint8)
    for rows, count in patterns:
        repeated = buffer[: count * rows.shape[1]].reshape(count, -1)
        # The default mode would copy through a second buffer.
        file.write_tensor_data(rows.take(np.arange(count) % len(rows), 0, repeated, mode="clip"))
    file.close()


def model_in(folder: Path, case: Case) -> Path:
    """The case's file, which is written if the folder lacks it."""
    if case.bits not in GGUF_TYPES:
        raise ValueError(f"no GGUF type matches {case.bits} bits")
    path = folder / f"{case.name}-{GGUF_TYPES[case.bits]}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # A later run must not take half a file for a whole one.
        partial = path.with_suffix(".partial")
        try:
            write_model(partial, case)
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
    return path

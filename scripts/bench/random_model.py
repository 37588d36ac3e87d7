#!/usr/bin/env python3
"""Write a Llama folder with random bf16 weights, for timing a server or a short answer.

Every token is a whole word, so each new token streams some text. None ends a reply.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file
from servers import WORDS
from shapes import LLAMAS, SHAPES, Shape
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Shard = dict[str, tuple[int, ...]]


def shards(shape: Shape) -> list[Shard]:
    hidden, inner, vocabulary = shape.width, shape.feed_forward, shape.vocabulary
    keys = shape.key_heads * shape.head_size
    layer: Shard = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    ends: list[Shard] = [{"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}]
    if not shape.is_tied:
        ends.append({"lm_head": (vocabulary, hidden)})
    layers = [{f"model.layers.{at}.{name}": it for name, it in layer.items()} for at in range(shape.layers)]
    return ends + layers


def write_shard(folder: Path, number: int, count: int, shard: Shard) -> None:
    generator, tensors = np.random.default_rng(number), {}
    for name, shape in shard.items():
        tensors[f"{name}.weight"] = weight = np.ones(shape, bfloat16)
        if weight.ndim == 2:
            for rows in np.array_split(weight, len(weight) // 64):
                rows[:] = (generator.random(rows.shape, np.float32) - 0.5) / 16
    save_file(tensors, folder / f"model-{number:05}-of-{count:05}.safetensors")


def write_tokenizer(folder: Path, size: int) -> None:
    words = [*WORDS, *(f"w{number}" for number in range(size - len(WORDS)))]
    # This is how a byte-level tokenizer writes a space.
    tokenizer = Tokenizer(models.WordLevel({f"Ġ{word}": at for at, word in enumerate(words)}, "Ġw0"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def write_folder(folder: Path, shape: Shape) -> None:
    folder.mkdir(parents=True)
    config = shape.config() | {"max_position_embeddings": 8192, "eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    parts = shards(shape)
    with ProcessPoolExecutor() as pool:
        jobs = [pool.submit(write_shard, folder, at, len(parts), it) for at, it in enumerate(parts, 1)]
        write_tokenizer(folder, shape.vocabulary)
        for job in jobs:
            job.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=LLAMAS)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write_folder(args.folder, SHAPES[args.shape])


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Write a model folder with random bf16 weights, for timing a server.

Every token is a whole word, so each new token streams some text. None ends a reply.
"""

import argparse
import json
from pathlib import Path

import torch
from language_models import SHAPES, Case
from servers import WORDS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig


def write_tokenizer(folder: Path, size: int) -> None:
    words = [*WORDS, *(f"w{number}" for number in range(size - len(WORDS)))]
    # This is how a byte-level tokenizer writes a space.
    tokenizer = Tokenizer(models.WordLevel({f"Ġ{word}": at for at, word in enumerate(words)}, "Ġw0"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()

    settings = Case(args.shape, None).config() | {"bos_token_id": None, "eos_token_id": None}
    config = LlamaConfig(max_position_embeddings=8192, **settings)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(args.folder, max_shard_size="2GB")
    write_tokenizer(args.folder, config.vocab_size)


if __name__ == "__main__":
    main()

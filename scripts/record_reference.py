#!/usr/bin/env python3
"""Runs a causal language model in PyTorch, in float32, and saves the file that `mlx verify` reads.

It needs torch, transformers and safetensors. docs/language-models.md describes the file.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.utils.hooks import RemovableHandle
from transformers import AutoModelForCausalLM, AutoTokenizer


def find_blocks(model: Any) -> list[torch.nn.Module]:
    """The decoder's blocks, which each family of models keeps under a name of its own."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    # `get_decoder` passes over a vision tower, but in a few families it returns the head.
    modules = [*model.get_decoder().modules(), *model.modules()]
    lists = [module for module in modules if isinstance(module, torch.nn.ModuleList)]
    if not lists:
        raise SystemExit(f"{type(model).__name__} has no list of blocks; record it with record_modules.py")
    return list(next((blocks for blocks in lists if len(blocks) == count), lists[0]))


@torch.inference_mode()
def activations(model: Any, prompt: list[int]) -> dict[str, torch.Tensor]:
    """The outputs of the embedding, each block, the last norm and the head, in that order."""
    seen: dict[str, torch.Tensor] = {}

    def note(name: str, value: Any) -> None:
        hidden = value if isinstance(value, torch.Tensor) else value[0]
        seen.setdefault(name, hidden.clone(memory_format=torch.contiguous_format))

    def watch(module: torch.nn.Module, name: str) -> RemovableHandle:
        return module.register_forward_hook(lambda _module, _inputs, output: note(name, output))

    handles = [watch(model.get_input_embeddings(), "model.embed_tokens")]
    handles += [watch(block, f"model.layers.{index}") for index, block in enumerate(find_blocks(model))]
    # Whatever the last norm is called, its output is the head's input.
    if (head := model.get_output_embeddings()) is not None:
        handles.append(head.register_forward_pre_hook(lambda _module, inputs: note("model.norm", inputs)))
    try:
        seen["last_logits"] = next_logits(model, prompt).clone(memory_format=torch.contiguous_format)
    finally:
        for handle in handles:
            handle.remove()
    return seen


@torch.inference_mode()
def next_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    # Without a cache, the reference does not depend on anyone's implementation of one.
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[:, -1]


def greedy(model: Any, prompt: list[int], count: int) -> list[int]:
    """The likeliest token, `count` times over. End-of-text does not stop it."""
    chosen: list[int] = []
    while len(chosen) < count:
        chosen.append(int(next_logits(model, prompt + chosen).argmax()))
    return chosen


def write_reference(model: Any, prompt: list[int], new_tokens: int, path: Path) -> None:
    floats = activations(model, prompt)
    integers = {"input_ids": prompt, "greedy_tokens": greedy(model, prompt, new_tokens)}
    tensors = floats | {name: torch.tensor([ids], dtype=torch.int32) for name, ids in integers.items()}
    save_file(tensors, path, metadata={"order": json.dumps(list(floats))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hugging Face name")
    parser.add_argument("reference", type=Path, help="the safetensors file to write")
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--prompt", help="text, which is not put through the chat template")
    inputs.add_argument("--ids", help="token ids separated by commas, for a model with no tokenizer")
    parser.add_argument("--new-tokens", type=int, default=24, help="how many tokens to decode")
    arguments = parser.parse_args()

    if arguments.ids is None:
        prompt = AutoTokenizer.from_pretrained(arguments.model).encode(arguments.prompt)
    else:
        prompt = list(map(int, arguments.ids.split(",")))
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    write_reference(model.eval(), prompt, arguments.new_tokens, arguments.reference)


if __name__ == "__main__":
    main()

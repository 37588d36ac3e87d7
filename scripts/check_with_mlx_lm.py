#!/usr/bin/env python3
"""Checks that Python's mlx-lm loads what `mlx quantize`, `lora` and `fuse` write, and computes the same."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import load_adapters, load_model

DATA = Path(__file__).parents[1] / "tests/data/lm"
FAMILIES = ["llama2", "llama3", "mistral", "qwen2", "qwen3", "gemma3", "gemma3-vision"]
GATHER_QMM = mx.gather_qmm


def gather_qmm(*arrays: Any, global_scale: Any = None, **options: Any) -> Any:
    """mlx-lm's quantized experts always pass `global_scale`, which the pinned MLX does not take."""
    return GATHER_QMM(*arrays, **options, **({} if global_scale is None else {"global_scale": global_scale}))


def agrees(mlx: Path, folder: Path, adapter: Path | None = None) -> bool:
    model, config = load_model(folder)
    if adapter:
        load_adapters(model, str(adapter))
    model.set_dtype(mx.float32)
    # mlx-lm gives Mistral and Qwen2 no sliding window, and Gemma 3 no cap on its logits.
    ids = mx.arange(5 if config["model_type"] in ("mistral", "qwen2") else 24)[None] * 13
    # It looks up the cache of a Gemma's first full layer, even in a model too shallow to have one.
    if config["model_type"] in ("gemma3", "gemma3_text"):
        text = getattr(model, "language_model", model).model
        cache = [None] * text.sliding_window_pattern * len(model.layers)
        tensors = {"input_ids": ids, "model.norm": text(ids, cache)}
    else:
        tensors = {"input_ids": ids, "logits": model(ids)}
    reference = folder.with_suffix(".safetensors")
    mx.save_safetensors(str(reference), tensors)

    flags = ["--dtype=f32", "--json", *([f"--adapter={adapter}"] if adapter else [])]
    result = subprocess.run([mlx, "verify", folder, reference, *flags], stdout=subprocess.PIPE, check=False)
    error = max(tensor["relative_l2"] for tensor in json.loads(result.stdout)["tensors"])
    print(f"{folder.name}{' with an adapter' if adapter else ''}: relative error {error:.1e}")
    return result.returncode == 0


def copy_tokenizer(folder: Path) -> None:
    for file in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(DATA / "llama3" / file, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlx", type=Path, default=Path("target/release/mlx"))
    parser.add_argument("only", nargs="*", help="folders of tests/data/lm/families, to check only those")
    arguments = parser.parse_args()
    mlx = arguments.mlx
    mx.gather_qmm = gather_qmm
    # A suffix marks another way of storing the same model.
    newer = arguments.only or [path.name for path in (DATA / "families").glob("*/") if "-" not in path.name]

    def run(*words: str | Path) -> None:
        subprocess.run([mlx, *words], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as name:
        scratch, results = Path(name), []
        data = scratch / "data.jsonl"
        data.write_text('{"text": "The ships arrived."}\n')

        def tune(folder: Path, adapter: Path) -> None:
            copy_tokenizer(folder)
            run("lora", folder, data, "-o", adapter, "--steps=5", "--layers=1", "--learning-rate=0.01")
            results.append(agrees(mlx, folder, adapter))

        for family in [
            *([] if arguments.only else FAMILIES),
            *(f"families/{name}" for name in sorted(newer)),
        ]:
            folder, adapter = scratch / Path(family).name, scratch / "adapter"
            run("quantize", DATA / family, folder, "--group-size=32")
            results.append(agrees(mlx, folder))
            tune(folder, adapter)
            for suffix, flags in {"fused": [], "dequantized": ["--dequantize"]}.items():
                fused = scratch / f"{folder.name}-{suffix}"
                run("fuse", folder, adapter, fused, *flags)
                results.append(agrees(mlx, fused))
            shutil.rmtree(adapter)
        if not arguments.only:
            # Quantizing leaves out the vision tower, and with it the prefix of the adapter's paths.
            folder = shutil.copytree(DATA / "gemma3-vision", scratch / "multimodal")
            # mlx-lm looks for the vocabulary's size outside `text_config`.
            config = json.loads((folder / "config.json").read_text())
            config["vocab_size"] = config["text_config"]["vocab_size"]
            (folder / "config.json").write_text(json.dumps(config))
            tune(folder, scratch / "adapter")
        for mode in () if arguments.only else ("mxfp4", "mxfp8", "nvfp4"):
            run("quantize", DATA / "llama2", scratch / mode, "--mode", mode)
            results.append(agrees(mlx, scratch / mode))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

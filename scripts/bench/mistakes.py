#!/usr/bin/env python3
"""Records PyTorch's float32 output after each block of four models, for the benchmark of mistakes.

    python scripts/bench/mistakes.py
    cargo test --workspace --bench mistakes

Each model gets a folder in target/mistakes, with its reference, its inputs and links to its files.
"""

import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer, WhisperForConditionalGeneration, WhisperProcessor

sys.path.append(str(Path(__file__).parents[1]))

from record_modules import record

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data/examples"
REFERENCE = "reference.safetensors"


def prepare(name: str, model: str) -> Path:
    folder = ROOT / "target/mistakes" / name
    folder.mkdir(parents=True, exist_ok=True)
    for file in ["config.json", "model.safetensors"]:
        (folder / file).unlink(missing_ok=True)
        (folder / file).symlink_to(hf_hub_download(model, file))
    return folder


def save_inputs(folder: Path, **inputs: torch.Tensor) -> None:
    save_file({name: tensor.contiguous() for name, tensor in inputs.items()}, folder / "inputs.safetensors")


def smollm2(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    prompt = "The lighthouse keeper climbed the stairs at dusk, lit the lamp, and wrote in his log that the"
    script, reference = ROOT / "scripts/record_reference.py", prepare("SmolLM2", name) / REFERENCE
    subprocess.run(
        [sys.executable, script, name, reference, "--prompt", prompt, "--new-tokens=1"], check=True
    )


def whisper(name: str = "openai/whisper-tiny", positions: int = 200) -> None:
    folder, processor = prepare("Whisper", name), WhisperProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name).eval()
    with wave.open(str(DATA / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    tokens = model.generate(features, task="transcribe", return_dict_in_generate=True).sequences[:, :-1]

    # The checker runs a port many times, so the encoder reads only the 4 seconds that hold the speech.
    encoder, features = model.model.encoder, features[..., : 2 * positions]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions])
    encoder.config.max_source_positions = positions
    save_inputs(folder, features=features.mT, tokens=tokens.int())
    with record(model.model, folder / REFERENCE, ["??coder.layers.?", "??coder.layer_norm"]) as keep:
        for side in ["encoder", "decoder"]:
            first = model.model.get_submodule(f"{side}.layers.0")
            first.register_forward_pre_hook(lambda _, inputs, side=side: keep(f"{side}.embed", inputs))
        keep("logits", model(features, decoder_input_ids=tokens).logits)


def minilm(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    folder, model = prepare("MiniLM", name), AutoModel.from_pretrained(name).eval()
    sentences = [
        "How do I bake bread?",
        "Knead the dough, let it rise for an hour, and heat the oven.",
        "Yes.",
    ]
    batch = AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    save_inputs(folder, ids=batch.input_ids.int(), is_token=batch.attention_mask.bool())
    with record(model, folder / REFERENCE, []) as keep:
        for index, state in enumerate(model(**batch, output_hidden_states=True).hidden_states):
            keep(f"block.{index}", state)


def resnet(name: str = "timm/resnet18.a1_in1k") -> None:
    folder, model = prepare("ResNet-18", name), timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = transform(Image.open(DATA / "clock.png"))[None]
    save_inputs(folder, images=x.movedim(1, -1))
    stem = torch.nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool)
    with record(model, folder / REFERENCE, []) as keep:
        for index, block in enumerate([stem, *model.layer1, *model.layer2, *model.layer3, *model.layer4]):
            keep(f"block.{index}", x := block(x))
        keep("logits", model.forward_head(x))


if __name__ == "__main__":
    smollm2()
    whisper()
    minilm()
    resnet()

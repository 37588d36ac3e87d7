"""Times mlx-lm and transformers as `mlx bench` times us. Call these in a `Worker`."""

import gc
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

from shapes import GROUP_SIZE, Case
from workloads import Figures, Workload


def median_rates(step_times: Callable[[], list[float]], work: Workload) -> tuple[float, float]:
    prefill, decode = [], []
    for _ in range(work.repeats):
        start = time.perf_counter()
        times = step_times()
        if len(times) != work.decode_tokens:
            raise RuntimeError(f"took {len(times)} full steps, not {work.decode_tokens}")
        prefill.append(work.rows * work.prompt_tokens / (times[0] - start))
        decode.append(work.rows * (len(times) - 1) / (times[-1] - times[0]))
    return statistics.median(prefill), statistics.median(decode)


def mlx_lm_model(case: Case) -> Any:
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten

    shape = case.shape
    family = importlib.import_module(f"mlx_lm.models.{shape.model_type}")
    model = family.Model(family.ModelArgs.from_dict(shape.config()))
    table = (shape.vocabulary, shape.width)
    model.model.embed_tokens.weight = mx.random.normal(table, scale=shape.embedding_deviation)
    model.set_dtype(mx.bfloat16)
    if case.bits:
        nn.quantize(model, GROUP_SIZE, case.bits)
    # One at a time, so that the dense weights never all exist at once.
    for _, weight in tree_flatten(model.parameters()):
        mx.eval(weight)
    mx.clear_cache()
    return model


def time_mlx_lm(model: Any, work: Workload) -> Figures:
    import mlx.core as mx
    from mlx_lm.generate import BatchGenerator, generate_step, generation_stream

    prompts = mx.random.randint(0, model.args.vocab_size, (work.rows, work.prompt_tokens)).tolist()

    def step_times() -> list[float]:
        steps: Any
        if work.rows == 1:
            steps = generate_step(mx.array(prompts[0]), model, max_tokens=work.decode_tokens)
        else:
            # All prompts are read at once, so that every step has every row.
            batch = BatchGenerator(
                model,
                max_tokens=work.decode_tokens,
                prefill_batch_size=work.rows,
                completion_batch_size=work.rows,
            )
            batch.insert(prompts)
            steps = (step for step in iter(batch.next_generated, []) if len(step) == work.rows)
        times = [time.perf_counter() for _ in steps]
        # mlx-lm works a step ahead, which must not count toward the next prefill.
        mx.synchronize(generation_stream)
        return times

    step_times()
    mx.reset_peak_memory()
    return Figures(*median_rates(step_times, work), mx.get_peak_memory())


def run_mlx_lm(case: Case, works: list[Workload], device: str) -> list[Figures]:
    import mlx.core as mx

    # mlx-lm makes its stream on the default device when it is imported.
    mx.set_default_device(getattr(mx, device))
    model = mlx_lm_model(case)
    figures = [time_mlx_lm(model, work) for work in works]
    # The next engine needs the device's memory.
    del model
    gc.collect()
    mx.clear_cache()
    return figures


class Clock:
    """A transformers streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # the prompt


def time_transformers(case: Case, work: Workload, on_gpu: bool) -> Figures:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**case.shape.config(), eos_token_id=None)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (work.rows, work.prompt_tokens))
    mask = torch.ones_like(prompt)

    def step_times() -> list[float]:
        clock = Clock()
        model.generate(prompt, attention_mask=mask, max_new_tokens=work.decode_tokens, streamer=clock)
        return clock.times

    step_times()
    if not on_gpu:
        return Figures(*median_rates(step_times, work))
    torch.cuda.reset_peak_memory_stats()
    return Figures(*median_rates(step_times, work), torch.cuda.max_memory_allocated())


def run_transformers(case: Case, works: list[Workload], device: str) -> list[Figures]:
    import torch

    figures = [time_transformers(case, work, device == "gpu") for work in works]
    gc.collect()
    torch.cuda.empty_cache()
    return figures

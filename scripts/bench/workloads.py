"""The work that a language-model benchmark gives each engine, and the figures that come back."""

from typing import NamedTuple


class Workload(NamedTuple):
    rows: int
    prompt_tokens: int
    decode_tokens: int
    repeats: int


class Figures(NamedTuple):
    """The rates are tokens a second, over all rows."""

    prefill: float
    decode: float
    peak_memory: int | None = None

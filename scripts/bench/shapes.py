"""The model shapes of `mlx bench`."""

from typing import Any, NamedTuple

GROUP_SIZE = 64
# The standard deviation of the random matrices.
DEVIATION = 0.02


class Shape(NamedTuple):
    model_type: str
    width: int
    layers: int
    feed_forward: int  # each expert's, if there are experts
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    is_tied: bool
    experts: int = 0
    chosen_experts: int = 0
    embedding_deviation: float = DEVIATION

    @property
    def is_hybrid(self) -> bool:
        return self.model_type == "qwen3_5_text"

    def config(self) -> dict[str, Any]:
        """The keys of `config.json`, for any shape but a hybrid."""
        config = {
            "model_type": self.model_type,
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.feed_forward * max(self.chosen_experts, 1),
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.is_tied,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072,
        }
        experts = {
            "num_experts": self.experts,
            "num_experts_per_tok": self.chosen_experts,
            "moe_intermediate_size": self.feed_forward,
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "rope_theta": 10000.0,
        }
        return config | experts if self.experts else config


SHAPES = {
    "135m": Shape("llama", 576, 30, 1536, 9, 3, 64, 49152, True),
    "1b": Shape("llama", 2048, 16, 8192, 32, 8, 64, 128256, True),
    "8b": Shape("llama", 4096, 32, 14336, 32, 8, 128, 128256, False),
    "1b-experts": Shape("qwen3_moe", 1024, 24, 512, 16, 8, 64, 49152, True, 32, 8),
    "0.8b-hybrid": Shape("qwen3_5_text", 1024, 24, 3584, 8, 2, 256, 248320, True),
    # Random attention blurs small embeddings, and all tokens then choose the same experts.
    "30b-a3b": Shape("qwen3_moe", 2048, 48, 768, 32, 4, 128, 151936, False, 128, 8, embedding_deviation=8),
}
LLAMAS = [name for name, shape in SHAPES.items() if shape.model_type == "llama"]


class Case(NamedTuple):
    """A shape's name, and its bits if it is quantized."""

    name: str
    bits: int | None

    def __str__(self) -> str:
        return f"{self.name} {self.bits}-bit" if self.bits else f"{self.name} bf16"

    @property
    def shape(self) -> Shape:
        return SHAPES[self.name]

    def bytes_per_step(self, rows: int, context: float) -> float:
        """What a decoding step must read: the matrices that it uses, and each row's keys and values."""
        shape = self.shape
        queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
        used = 1.0
        if shape.experts:
            # An expert is read once, however many rows choose it. Rows are taken to choose independently.
            used = shape.experts * (1 - (1 - shape.chosen_experts / shape.experts) ** rows)
        router = shape.experts
        layer = 2 * queries + 2 * keys + router + 3 * shape.feed_forward * used
        weights = shape.width * (shape.layers * layer + shape.vocabulary)
        # A group has a scale and a bias, of two bytes each.
        weight_bytes = self.bits / 8 + 4 / GROUP_SIZE if self.bits else 2
        return weights * weight_bytes + rows * shape.layers * context * keys * 4

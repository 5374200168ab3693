"""The models whose steps norm-bench times, as configurations of transformers with random weights."""

from dataclasses import dataclass

from norm_mlir.dialect.types import Element

FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
MODELS = {
    "qwen3-0.6b": ("qwen3", 28, 151936, (1024, 3072, 16, 8, 128)),
    "llama-3.2-1b": ("llama", 16, 128256, (2048, 8192, 32, 8, 64)),
    "qwen3-8b": ("qwen3", 36, 151936, (4096, 12288, 32, 8, 128)),
    "llama-3-8b": ("llama", 32, 128256, (4096, 14336, 32, 8, 128)),
}
"""The family, the layers, the vocabulary and the `FIELDS` of those that need no download."""


@dataclass(frozen=True)
class ModelCase:
    """One step of a model's first layers, without its output head."""

    model: str
    layers: int
    batch: int
    context: int
    element: Element
    is_prefill: bool
    """Whether the step fills the whole context. Otherwise it adds one token to a nearly full cache."""
    has_fp8_weights: bool
    bytes_moved: int = 0
    """Those of the layers' weights and caches, once the model has been built."""
    suite = "model"

    @property
    def name(self) -> str:
        return f"{self.model.rstrip('/').rpartition('/')[2]}{'-fp8' * self.has_fp8_weights}"

    @property
    def size(self) -> str:
        """The layers, the batch, the new tokens and the context."""
        return f"{self.layers}x{self.batch}x{self.context if self.is_prefill else 1}x{self.context}"

    @property
    def title(self) -> str:
        return f"{self.name} {self.size}"

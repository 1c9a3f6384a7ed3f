"""Attention, its key-value cache, and rotary position embeddings."""

from .dot_product_attention import DotProductAttention
from .inference import InferenceParams
from .rope import RotaryPositionEmbedding

__all__ = ["DotProductAttention", "InferenceParams", "RotaryPositionEmbedding"]

"""Estimates from a model's configuration how much GPU memory serving needs, beyond the weights and the KV cache."""

from dataclasses import dataclass
from typing import Any

from sglang_xpu.ops.matmul.kernels.dispatch import SCRATCH

MIB, GIB = 1 << 20, 1 << 30

DRIVER_BYTES = GIB  # reserved for the driver and oneDNN, whose memory torch does not count
VISION_BYTES = GIB  # reserved for a vision tower, whose activations grow with the size of an image
FRAGMENTATION = 1.5  # the ratio of reserved to used memory in torch's allocator, as sequence lengths vary
CHUNK_SIZES = (512, 1024, 2048, 4096, 8192)
# The shares of the GPU's memory that we aim to give a prefill chunk's activations, logits, and per-slot buffers.
CHUNK_SHARE, LOGITS_SHARE, SLOTS_SHARE = 0.035, 0.015, 0.005
INTEGRATED_CACHE_SHARE = 1 / 8  # the KV cache's largest share of an integrated GPU's memory, which is main memory
SLOT_BYTES = 80  # per slot of the KV cache, for SGLang's input buffers and its list of free slots
LOGIT_BYTES = 16  # per logit: the matmul's output, its float32 copy, and two more copies for logprobs


@dataclass(frozen=True)
class MemoryNeeds:
    """The bytes that one GPU needs for each unit of work."""

    per_token: int  # the activations of one token of a prefill, in the widest layer
    per_logit_row: int
    per_request: int  # a running request's rows of the page tables, at 12 bytes per token of context
    is_multimodal: bool
    scratch: int  # the buffer into which a long prefill dequantises weights

    @classmethod
    def of(cls, model: Any, tp_size: int) -> "MemoryNeeds":
        """Estimates the sizes from SGLang's `ModelConfig`."""
        text, hidden = model.hf_text_config, model.hidden_size

        def largest(*names: str) -> int:
            values = [getattr(text, name, None) or 0 for name in names]
            return max(max(value) if isinstance(value, list) else value for value in values)

        # These count the elements alive per token. An MLP holds gate, up and their product; 6, 8 and 12 are estimates.
        # `hidden * tp_size` cancels the division below, as an expert's output is not sharded.
        dense = 3 * (largest("intermediate_size", "shared_expert_intermediate_size", "n_inner") or 4 * hidden)
        top_k = largest("num_experts_per_tok", "top_k_experts", "moe_topk")
        routed = top_k * (3 * (largest("moe_intermediate_size") or dense // 3) + hidden * tp_size)
        attention = 8 * (model.num_attention_heads or 0) * (model.head_dim or 0)  # Mamba has none
        linear_attention = 12 * largest("linear_num_value_heads") * largest("linear_value_head_dim")
        widest = max(dense + routed, attention, linear_attention) // tp_size
        per_token = (6 * hidden + widest) * model.dtype.itemsize
        scratch = min(SCRATCH, hidden * widest) * model.dtype.itemsize if model.quantization else 0
        return cls(per_token, model.vocab_size * LOGIT_BYTES, 12 * model.context_len, model.is_multimodal, scratch)

    def chunk_size(self, gpu_bytes: int) -> int:
        """Returns the prefill chunk size, in tokens, for a GPU with this many bytes."""
        fitting = (size for size in CHUNK_SIZES if size * self.per_token <= CHUNK_SHARE * gpu_bytes)
        return max(fitting, default=CHUNK_SIZES[0])

    def max_logit_rows(self, gpu_bytes: int) -> int:
        """Returns the rows of logits that fit, as a multiple of 8 in 16..256. This caps requests and logprob chunks."""
        return min(max(int(LOGITS_SHARE * gpu_bytes / self.per_logit_row) // 8 * 8, 16), 256)

    def max_speculating_requests(self, gpu_bytes: int, draft_tokens: int) -> int:
        """Returns how many requests may run if each has `draft_tokens` rows of logits, from 8 to SGLang's 48."""
        return min(max(self.max_logit_rows(gpu_bytes) // draft_tokens, 8), 48)

    def reserve(self, tokens: int, rows: int, requests: int, graph_rows: int) -> int:
        """Returns the bytes to keep free for a prefill of `tokens` with `rows` of logits, and for the graphs' pool."""
        transient = FRAGMENTATION * (tokens * self.per_token + rows * self.per_logit_row + self.scratch)
        graphs = graph_rows * (self.per_token + self.per_logit_row // 2)  # a graph makes no copies for logprobs
        fixed = DRIVER_BYTES + (VISION_BYTES if self.is_multimodal else 0)
        return int(fixed + transient + graphs + requests * self.per_request)

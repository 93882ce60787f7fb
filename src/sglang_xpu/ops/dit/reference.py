"""The element-wise steps of a diffusion transformer's block, in torch.

Each rounds where SGLang's eager code rounds: fifty denoising steps amplify any other choice into another video.
`index` gives each token its row of the small tables `shift`, `scale` and `gate`, which may be float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()


def qk_norm_rope(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos_sin: Tensor | None, eps: float) -> None:
    """In place, on [tokens, heads, head_size]. `cos_sin` is [tokens, rotary], and turns a head's first `rotary`."""
    for x, weight in ((q, q_weight), (k, k_weight)):
        x.copy_(_normed(x, weight, eps))
        if cos_sin is not None:
            cos, sin = cos_sin[:, None].float().chunk(2, -1)
            turned = x[..., : cos_sin.shape[1]]
            first, second = turned.float().chunk(2, -1)
            turned.copy_(torch.cat((first * cos - second * sin, second * cos + first * sin), -1))


def silu_mul(x: Tensor, in_place: bool) -> Tensor:
    """For x = [gate, up]. In place, the result is the gate's half of x."""
    gate, up = x.chunk(2, -1)
    return F.silu(gate, inplace=in_place).mul_(up)


def norm_modulate(
    x: Tensor, weight: Tensor, eps: float, shift: Tensor, scale: Tensor, index: Tensor, stepwise: bool
) -> Tensor:
    """Rounds after every step, or only at the end."""
    normed = _normed(x, weight, eps)
    if stepwise:
        return (normed.to(x.dtype) * (1 + scale)[index] + shift[index]).to(x.dtype)
    return (normed * (1 + scale.float())[index] + shift[index]).to(x.dtype)


def gated_residual(x: Tensor, gate: Tensor, update: Tensor, index: Tensor, in_place: bool) -> Tensor:
    total = (x + gate[index] * update).to(x.dtype)
    return x.copy_(total) if in_place else total

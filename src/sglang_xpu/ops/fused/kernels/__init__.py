"""The Triton kernels of the fused step. `dispatch` lists each op's launches in order.

`lora.kernels.pool` defines the arguments a, b and `rows`, and this package's `lora` defines `low`.
"""

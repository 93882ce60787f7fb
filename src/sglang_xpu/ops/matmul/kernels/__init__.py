"""Triton kernels that multiply by quantised or plain weights. Linear layers, experts and the fused step share them.

`tensors`, `order` and `bias` are those of a `Segment`, which has `outputs` rows and `columns` columns, and CODEC is its
codec's `Decoder`. A row of x is `inputs` long, which can differ from `columns` only if there is an `order`. `expert`
selects a matrix of a stack, and is 0 for a linear layer. `n` indexes the weight's rows and `m` those of x, and their
masks are `real` and `live`.

A *plane* is a tensor that holds some bits of every code, and a *table* holds scales or the like. A *number* is a
decoded code, before its scale. A *slice* is 16 consecutive columns. A *block* is 32 bytes of one row of a plane: 16
words of 16 bits, which hold a few slices, the first in their lowest bits.

row       the main loop for one row of x, without `tl.dot`
tile      the main loop for several rows, with tensors of pointers: NVIDIA's, and Intel's for odd sizes and float32
blocks    the main loop for several rows, with Intel's 2D block loads
tables    what those three share: scales, zero points and the bias
linear    the kernels of a linear layer, which `dispatch` launches as `plans` says
"""

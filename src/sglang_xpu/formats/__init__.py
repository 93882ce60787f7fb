"""Quantised checkpoints in; the layouts of `ops.quant`, or a refusal, out.

config    reads a quantization_config into a `Plan`, which gives each module's `Scheme`
stream    gathers each module's tensors as a checkpoint is read, and `packings` makes a `Matrix` of them
window    lets that matrix pass for a 16-bit weight, which an engine's own code can route, split and shard
slot      a layer's tensors on the device. What is copied to it is repacked, or, if it has 16 bits, goes to `rounding`.
"""

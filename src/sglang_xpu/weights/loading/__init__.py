"""Puts a checkpoint's quantised modules into a model's layers.

stream     gathers each module's tensors as the checkpoint is read, and has its reader make a `Matrix` of them
stacking   stacks the matrices of gpt-oss's experts
window     presents a matrix as a 16-bit weight, which the engine's own code can rename, split and shard
placement  chooses the segments of a layer, and the codec of each
columns    cuts this rank's columns from a matrix, in the order and the groups that its segment has
slot       holds a layer's weight, and repacks the matrices that are copied into it
"""

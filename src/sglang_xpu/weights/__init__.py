"""Holds quantised weights, and loads them from a checkpoint. Nothing here imports SGLang.

A weight on the device:

codec       `Codec`, which is all that the rest of the project knows about a quantised format
codecs/     one file for each format: its parts, their layouts, its decoders and its test values
layouts     the ways in which one part can lie in device memory
weight      `Weight`, a layer's rows as `Segment`s, each with its own codec

From a checkpoint to the device:

readers/    one file for each producer. It reads the configuration into a `Plan`, and a module into a `Matrix`.
plan        gives each module its `Scheme`, which says how the checkpoint stores it
stored      one module's tensors, as the checkpoint stores them, with the checks that readers make
matrix      one module's weights, as the parts of its codec
loading/    puts each matrix, or this rank's shard of it, into its layer

checkpoint/ checks any checkpoint, quantised or not: its files are whole, and it fills each parameter exactly once
"""

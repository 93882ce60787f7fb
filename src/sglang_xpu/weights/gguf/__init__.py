"""Presents a GGUF file as an ordinary model: a folder of small files, and a stream of named tensors.

naming/         finds the files that a user means
header          reads and checks their metadata and their list of tensors
metadata        gives typed access to one architecture's metadata
catalogue       records which tensor holds each weight, and checks its shape
architectures/  one file for each family. It makes the config.json, and says how to undo llama.cpp's converter.
towers/         the same for each vision tower, which is in an mmproj file
rope            recovers the rope parameters
tensors         reads each tensor under its name in transformers, and in its order there
blocks          turns a quantised type's blocks into the parts of its codec
vocabulary      builds the tokenizer from the tokens, and their merges or scores
tokenizer       writes the tokenizer and the chat template
folder          writes the folder that SGLang and transformers read
"""

"""Checks that a checkpoint, quantised or not, writes each of the model's parameters exactly once.

files   chooses the weights files and reports a damaged one, with the help of `holes`
audit   records where the engine's loader puts each tensor, in a `Coverage` for each parameter
unused  decides which of the tensors that the loader skipped should have been loaded
"""

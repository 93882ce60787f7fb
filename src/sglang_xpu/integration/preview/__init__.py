"""What `check` and `bench` ask of SGLang about a model that is not loaded.

Each of `check`'s questions is a generator that runs in a process of its own.
"""

"""SGLang on Intel GPUs. SGLang loads this package through its entry points; there is nothing to import."""

__version__ = "0.1.0"

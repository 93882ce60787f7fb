"""What `sglang-xpu check` asks of SGLang. Each question is a generator that runs in a process of its own."""

"""Models the time of our kernels on Intel's GPUs, from counts of their machine code. Nothing here is measured.

docs/contributing/cost-model.md gives the rules. A call passes through these modules in order:

workloads   names the calls, and `operands` makes their tensors
calls       catches the launches of a call, and adds up their times
profiles    counts one launch in the interpreter, with the help of `sampling`, `instructions` and `latency`
bounds      turns the counts into times, with the constants in `hardware`
"""

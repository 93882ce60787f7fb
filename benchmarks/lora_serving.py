"""The cost of dense LoRA in the real engine, beside SGLang's Triton back ends: python -m benchmarks.lora_serving"""

import argparse
import dataclasses
import json
from pathlib import Path

from benchmarks._rig import describe_rig
from sglang_xpu.bench import serving, timing
from sglang_xpu.bench.serving import NO_LORA, Setup
from sglang_xpu.ops.models import MODELS

# Four engines fit in 80 GB. In this order the baseline of each mode takes turns with the back ends nearest to it.
SETUPS = [
    *(Setup(backend, "graph") for backend in (NO_LORA, "xpu", "triton_v2", "triton")),
    *(Setup(backend, "eager") for backend in (NO_LORA, "xpu", "triton", "csgmv")),
    Setup("csgmv", "graph"),
    Setup("triton_v2", "eager"),
]


def waves(setup):
    """Eager waves are long, so only the two whose difference is smallest are repeated."""
    return 3 if setup.mode == "graph" or setup.backend in (NO_LORA, "xpu") else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results") / "lora_serving.json")
    parser.add_argument("--engines", type=int, default=len(SETUPS), help="measure only the first so many")
    args = parser.parse_args()
    rows = []
    for row in serving.measure(MODELS[0], 32, SETUPS[: args.engines], waves=waves, side_by_side=4):
        print(row, flush=True)
        rows.append(dataclasses.asdict(row))
    rig = describe_rig()
    args.output.write_text(json.dumps(rig | dataclasses.asdict(timing.limits()) | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()

"""Where a benchmark's results go, and what they say about the rig."""

import argparse
import json
from pathlib import Path

import torch
import triton

from sglang_xpu import device


def parser(script, description):
    parser = argparse.ArgumentParser(description=description)
    default = Path(script).with_name("results") / f"{Path(script).stem}.json"
    parser.add_argument("--output", type=Path, default=default)
    return parser


def shown(rows):
    """Prints each row as it comes, so that a run which is cut short still tells something."""
    return [print(row, flush=True) or row for row in rows]


def save(output, **found):
    rig = {"device": device.current().name, "torch": torch.__version__, "triton": triton.__version__}
    output.write_text(json.dumps(rig | found, indent=1) + "\n")

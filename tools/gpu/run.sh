#!/usr/bin/env bash
# On the NVIDIA machine, in a checkout that `python -m tools.gpu.pack` has packed.
#   tools/gpu/run.sh              the tests, then the benchmarks
#   tools/gpu/run.sh COMMAND...   one command, on the same rig
set -euo pipefail
cd "$(dirname "$0")/../.."
site=${TMPDIR:-/tmp}/sglang-xpu-rig

if [[ ! -e $site/ready ]]; then
  mkdir -p "$site"
  tar -C "$site" -xf .rig/sglang.tar.xz &
  printf '%s\n' .rig/*.whl | xargs -P "$(nproc)" -I WHEEL python3 -m zipfile -e WHEEL "$site"
  wait $!
  # nvcc takes over five minutes for all of Marlin's variants. The benchmarks time only symmetric int4 in groups of 128.
  sed -i -E 's/^ +COMMON(_GET_IF\(host::kU4B8\))$/BIGGROUP\1;/; /^ +\w+_GET_IF\(host::\w+\)$/d' \
    "$site"/sglang/kernels/jit/csrc/gemm/{marlin/gptq_marlin,marlin_moe/moe_wna16_marlin}.cuh
  python3 -m compileall -qq -j 0 "$site" || true  # or every worker would, one file at a time; templates don't compile
  touch "$site/ready"
fi

export PYTHONPATH=$PWD/tools/gpu/site:$PWD/src:$site:$PWD PYTHONUNBUFFERED=1
export SGLANG_XPU_DEVICE=cuda SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1
export HF_HUB_OFFLINE=1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo

if (($#)); then exec "$@"; fi
python3 -m pytest --full -n 8 tests/unit/ops tests/engine --ignore tests/engine/diffusion
for benchmark in benchmarks/[a-z]*.py; do
  python3 -m "benchmarks.$(basename "$benchmark" .py)"
done
python3 -m sglang_xpu bench --graphs --json > benchmarks/results/ops.json

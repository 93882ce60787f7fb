"""Measurements. `sglang-xpu bench` and the scripts in benchmarks/ are both thin fronts to this."""

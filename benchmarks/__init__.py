"""Measurements against baselines and peers. `python -m benchmarks` runs them all and fills docs/benchmarks.md."""

"""Benchmarks. Run `python -m bench --help` in the repository's root."""

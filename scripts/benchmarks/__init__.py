"""Benchmarks of jfloat against its peers, reported as ratios within one run."""

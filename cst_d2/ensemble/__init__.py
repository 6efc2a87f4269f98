"""Weighted boxes fusion, and the prediction files that it reads, joins and writes. None of it needs PyTorch."""

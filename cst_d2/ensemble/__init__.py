"""Weighted boxes fusion, and the prediction files that it reads and writes."""

"""The analyses written the plain way in PyTorch and SciPy: independent answers, and speed baselines."""

"""Files, errors, the console and the machine. Nothing here needs PyTorch."""

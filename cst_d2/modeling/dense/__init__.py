"""One-stage detectors, which predict a box and class scores at every cell of the pyramid."""

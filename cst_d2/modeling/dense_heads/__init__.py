"""The parts of one-stage detectors: their cells, assigners and losses, and the box refiner."""

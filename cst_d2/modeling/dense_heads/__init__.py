"""The parts of one-stage detectors: assigners, losses and the box refiner."""

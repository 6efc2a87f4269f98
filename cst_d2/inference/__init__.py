"""From trained teachers to detections."""

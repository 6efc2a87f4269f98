"""Semi-supervised object detection on Detectron2."""

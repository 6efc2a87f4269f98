"""Writes a trained network as an ONNX file or as a stock Detectron2 model, and runs such an ONNX file."""

"""Post-training quantization of ONNX models to int8. All but `quantize` needs the package `onnx`."""

model: {path: source.onnx}
calibration: {data: data.npz}
precision:
  overrides:
    - {op: Softplus, precision: fp32}
target: onnx

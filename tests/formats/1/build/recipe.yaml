name: net
seed: 0
model:
  path: /project/source.onnx
  args: {}
inputs: {}
calibration:
  data: /project/data.npz
  samples: 256
  table_names: {}
  table_header: TRT-8601-EntropyCalibration2
  device: auto
algorithm:
  name: auto
  percentile: 99.99
precision:
  default: int8
  fallback: fp16
  overrides:
  - layers: []
    op: [Softplus]
    tensors: []
    precision: fp32
plugins: {}
validation:
  enabled: true
  min_sqnr: 15.0
  label_column: label
  check_data: true
  keep_samples: 4
recovery:
  enabled: true
  objective: accuracy
target:
  name: onnx
  engine: false
  runtime: auto
  precisions: [int8, fp8, fp16, bf16, fp32]
  measure: true
python_path: [/project]

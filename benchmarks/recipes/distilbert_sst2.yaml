model:
  path: ${oc.env:MODELS}/distilbert_sst2.onnx
inputs:
  input_ids: &tokens
    shape: {min: [1, 8], opt: [8, 64], max: [32, 128]}
  attention_mask: *tokens
calibration:
  data: ${oc.env:DATA}/sst2/calibration.npz
  samples: 256

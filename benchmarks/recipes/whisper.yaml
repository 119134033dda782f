model:
  path: ${oc.env:MODELS}/whisper.onnx
calibration:
  data: ${oc.env:MODELS}/speech_calibration.npy
  samples: 16

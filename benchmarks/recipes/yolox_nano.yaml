model:
  path: ${oc.env:MODELS}/yolox_nano.onnx
inputs:
  images:
    image: {preset: yolox, library: pillow}
calibration:
  data: ${oc.env:DATA}/coco/calibration
  samples: 96

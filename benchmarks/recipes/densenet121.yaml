extends: resnet50.yaml
model:
  path: ${oc.env:MODELS}/densenet121.onnx
inputs:
  image:
    image: {crop_fraction: 0.875}
calibration:
  samples: 32

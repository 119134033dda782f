extends: resnet50.yaml
model:
  path: ${oc.env:MODELS}/efficientnet_b0.onnx
inputs:
  image:
    image: {crop_fraction: 0.875}

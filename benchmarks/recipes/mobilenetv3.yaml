extends: resnet50.yaml
model:
  path: ${oc.env:MODELS}/mobilenetv3.onnx
inputs:
  image:
    image: {crop_fraction: 0.875}

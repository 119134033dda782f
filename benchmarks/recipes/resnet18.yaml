extends: resnet50.yaml
model:
  path: ${oc.env:MODELS}/resnet18.onnx

extends: resnet50.yaml
model:
  path: ${oc.env:MODELS}/vit_b16.onnx
inputs:
  image:
    image: {resize: stretch, interpolation: bilinear, mean: 0.5, std: 0.5}

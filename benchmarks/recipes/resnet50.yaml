model:
  path: ${oc.env:MODELS}/resnet50.onnx
inputs:
  image:
    shape: {min: [1, 3, 224, 224], opt: [8, 3, 224, 224], max: [64, 3, 224, 224]}
    image: {preset: timm, crop_fraction: 0.95}
calibration:
  data: ${oc.env:DATA}/imagenet/calibration
  samples: 128

model:
  path: ${oc.env:MODELS}/detr.onnx
inputs:
  image:
    image: {preset: torchvision, resize: stretch}
calibration:
  data: ${oc.env:DATA}/coco/calibration
  samples: 32

# So small that start-up is all there is to time.
model:
  path: ${oc.env:MODELS}/tiny.onnx
inputs:
  image:
    image: {preset: torchvision}
calibration:
  data: ${oc.env:DATA}/imagenet/calibration
  samples: 128

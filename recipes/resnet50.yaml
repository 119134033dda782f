# A pretrained ResNet-50 with a dynamic batch. Exporting it needs the [torch] extra.
model:
  export: trtbuild.exporters:timm
  args: {name: resnet50.a1_in1k}
inputs:
  image:
    shape: {min: [1, 3, 224, 224], opt: [8, 3, 224, 224], max: [64, 3, 224, 224]}
    image: {preset: timm, crop_fraction: 0.95}
calibration:
  # Drawn shapes, so that the example runs as it is. For an engine to use on photographs, calibrate on some:
  #   trtbuild build recipes/resnet50.yaml calibration.data=path/to/photographs
  data: drawings:for_imagenet
  samples: 128

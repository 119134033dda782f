# A pretrained DenseNet-121, whose blocks concatenate tensors of unlike ranges. Needs the [torch] extra.
extends: resnet50.yaml
model:
  args: {name: densenet121.ra_in1k}
inputs:
  image:
    image: {crop_fraction: 0.875}

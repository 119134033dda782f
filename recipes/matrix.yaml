# Every example in two precisions: trtbuild matrix recipes/matrix.yaml
# resnet50 and densenet need the [torch] extra. --filter picks other jobs, as in --filter unet.
name: examples
recipes: ["*.yaml"]
axes:
  precision: [int8, fp16]
exclude:
  - {recipe: densenet, precision: fp16}
include:
  - {recipe: minilm, precision: fp8, target: ada}

# A U-Net with a sigmoid output and dynamic height and width. The model is a small one with random weights.
model:
  export: small_models:unet
inputs:
  image:
    shape: {min: [1, 3, 32, 32], opt: [1, 3, 64, 64], max: [4, 3, 256, 256]}
calibration:
  data: drawings:small
  samples: 64

# A detector with a second input, im_info, and a plugin that has no INT8. The model is a small one with random weights.
model:
  export: small_models:detector
inputs:
  im_info:
    constant: [64, 64, 1.6]  # With image files, `from_image: [height, width, scale]` takes it from each resize.
plugins:
  ClipBoxes:
    library: clip_boxes_plugin.py
    reference: small_models:clip_boxes
    int8: false
calibration:
  data: drawings:small
  samples: 64

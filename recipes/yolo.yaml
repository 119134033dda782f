# A YOLO whose one output holds pixel coordinates beside scores. The model is a small one with random weights.
# For a real one, `trtbuild init yolo.onnx --data images --preset yolo` writes the recipe.
model:
  export: small_models:yolo
calibration:
  data: drawings:small
  samples: 64

# A pretrained transformer: all-MiniLM-L6-v2, as exported by Xenova. It downloads 90 MB and needs no PyTorch.
model:
  path: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
inputs:
  input_ids: &tokens
    shape: {min: [1, 8], opt: [8, 32], max: [32, 128]}
  attention_mask: *tokens
  token_type_ids: *tokens
tokenizer:
  path: hf://Xenova/all-MiniLM-L6-v2/tokenizer.json
  length: 32
calibration:
  data: data/sentences.txt  # Model-written for this example. Use text like your own.
  samples: 96

# A language model with a cache and 4-bit weights: distilgpt2. Exporting it needs the [torch] extra.
model:
  export: trtbuild.exporters:causal_lm
  args: {name: distilbert/distilgpt2}
  edits:
    - {io: fp16}  # Otherwise every step would convert the whole cache, there and back.
inputs:
  input_ids:
    shape: {min: [1, 1], opt: [1, 1], max: [1, 64]}
  past.*:
    state_of: present.*
    shape: {min: [1, 12, 0, 64], opt: [1, 12, 128, 64], max: [1, 12, 448, 64]}
tokenizer:
  path: hf://distilbert/distilgpt2/tokenizer.json
  length: 64
calibration:
  data: data/sentences.txt  # Model-written for this example. Use more and longer text, like your own.
precision:
  default: int4

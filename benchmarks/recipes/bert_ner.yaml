extends: distilbert_sst2.yaml
model:
  path: ${oc.env:MODELS}/bert_ner.onnx
tokenizer:
  path: hf://google-bert/bert-base-cased/tokenizer.json
  length: 64
calibration:
  data: ${oc.env:MODELS}/names_calibration.txt
  samples: 64

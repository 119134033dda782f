"""The exporters, on tiny models that are made here. They are skipped without PyTorch."""

import numpy as np
import onnx
import pytest
import tokenizers
from kit import ROOT, run

from trtbuild import exporters
from trtbuild.exporters import loading
from trtbuild.support.errors import InputError

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
SENTENCES = ROOT / "recipes/data/sentences.txt"
SIZES = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def saved(folder, model):
    """With a tokenizer that tells the two texts of a pair apart, if the model is a BERT."""
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=400, special_tokens=["[PAD]", "[UNK]"])
    core.train_from_iterator([*loading.SENTENCES, *SENTENCES.read_text().splitlines()], trainer)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (model.config.model_type == "bert")]
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", model_input_names=names)
    fast.save_pretrained(folder), model.eval().save_pretrained(folder)
    return str(folder)


def bert(kind="BertForSequenceClassification"):
    torch.manual_seed(0)
    return getattr(transformers, kind)(transformers.BertConfig(**SIZES, initializer_range=0.3))


def test_a_model_for_pairs_takes_token_types(tmp_path):
    exporters.transformers("m.onnx", name := saved(tmp_path, model := bert()))
    tokens = loading.tokenizer(name)("where is the ferry", "it leaves at six", return_tensors="pt")
    assert tokens["token_type_ids"].any()
    got = run("m.onnx", [{key: value.numpy() for key, value in tokens.items()}])[0][0]
    assert np.allclose(got, model(**tokens).logits.detach(), atol=1e-4)


def test_a_recipe_need_not_give_the_token_types_a_shape(project, tmp_path):
    name, shape = saved(tmp_path / "bert", bert()), {"shape": {"min": [1, 8], "opt": [1, 16], "max": [2, 32]}}
    project.write(
        model_source={"export": "trtbuild.exporters:transformers", "args": {"name": name}},
        inputs={"input_ids": shape, "attention_mask": shape},
        tokenizer={"path": f"{name}/tokenizer.json", "length": 16},
        calibration={"data": str(SENTENCES), "samples": 16},
    ).build("precision.default=fp16", "target=ada")
    assert project.manifest["profiles"][0]["token_type_ids"] == [[1, 8], [1, 16], [2, 32]]


def test_without_a_task_the_saved_model_is_exported_and_no_head_is_made_up(tmp_path):
    exporters.transformers("m.onnx", saved(tmp_path, bert("BertModel")))
    assert [each.name for each in onnx.load("m.onnx").graph.output] == ["hidden"]


def test_an_untrained_head_is_refused_but_not_one_that_is_unused(tmp_path):
    name = saved(tmp_path, bert("BertForMaskedLM"))
    exporters.transformers("m.onnx", name, task="")  # Its pooler is untrained too.
    with pytest.raises(InputError, match=r"no trained values for .*classifier\.weight"):
        exporters.transformers("head.onnx", name, task="SequenceClassification")


@pytest.mark.parametrize(("hides", "words"), [("a value", "from PyTorch's"), ("a size", "other shapes")])
def test_what_tracing_does_not_capture_is_refused(tmp_path, hides, words):
    class Untraceable(torch.nn.Module):
        def forward(self, image):
            return image.mean((2, 3)) * float(image.std() + 1) if hides == "a value" else image.reshape(len(image), 192)

    with pytest.raises(InputError, match=words):
        exporters._export_classifier(Untraceable(), "m.onnx", 8)
    assert not list(tmp_path.rglob("m.onnx"))


def test_an_embedder_has_its_own_pooling(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(saved(tmp_path / "body", bert("BertModel")), device="cpu")
    model.save(str(tmp_path / "whole"))
    exporters.sentence_transformers("m.onnx", str(tmp_path / "whole"))
    texts = ["the ferry leaves", "how do I reset the password on a locked account"]
    tokens = model.tokenizer(texts, padding=True, return_tensors="np")
    assert np.allclose(run("m.onnx", [dict(tokens)])[0][0], model.encode(texts), atol=1e-4)


def test_a_causal_model_goes_from_its_name_to_an_int4_engine_with_a_cache(project, tmp_path):
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=1, initializer_range=0.1)
    name = saved(tmp_path / "llama", transformers.LlamaForCausalLM(config))
    cache = {"state_of": "present.*", "shape": {"min": [1, 1, 0, 16], "opt": [1, 1, 8, 16], "max": [1, 1, 32, 16]}}
    project.write(
        model_source={"export": "trtbuild.exporters:causal_lm", "args": {"name": name}},
        inputs={"input_ids": {"shape": {"min": [1, 1], "opt": [1, 1], "max": [1, 32]}}, "past.*": cache},
        tokenizer={"path": f"{name}/tokenizer.json", "length": 32},
        calibration={"data": str(SENTENCES), "samples": 32},
    ).build("precision.default=int4", "target=ada")
    assert len(project.manifest["states"]) == 4 and project.manifest["validation"]["outputs"][0]["kind"] == "tokens"
    assert project.precisions["/model/lm_head/MatMul"] == "int4" and (project.out / "model.engine").exists()


def test_the_two_halves_of_a_model_together_give_its_logits(tmp_path):
    config = transformers.T5Config(vocab_size=400, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    name = saved(tmp_path, model := transformers.T5ForConditionalGeneration(config))
    for part in ("encoder", "decoder"):
        exporters.encoder_decoder(f"{part}.onnx", name, part)
    source, text = np.array([[5, 9, 33, 2]]), np.array([[0, 7, 8]])
    crosses = run("encoder.onnx", [{"input_ids": source, "attention_mask": np.ones_like(source)}])
    feed = {each.name: value[0] for each, value in zip(onnx.load("encoder.onnx").graph.output, crosses, strict=True)}
    feed |= {name.replace("cross", "past"): value[:, :, :0] for name, value in feed.items()}
    got = run("decoder.onnx", [{**feed, "input_ids": text, "encoder_attention_mask": np.ones_like(source)}])[0][0]
    assert np.allclose(
        got, model(torch.tensor(source), decoder_input_ids=torch.tensor(text)).logits.detach(), atol=1e-3
    )
    with pytest.raises(InputError, match="has two halves"):
        exporters.transformers("m.onnx", name)

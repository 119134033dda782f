"""Export the benchmarks' models, speak Whisper's samples and write BERT's. Needs the [torch] extra and espeak-ng.

Usage: MODELS=FOLDER models.py [NAME ...]

Files that are there already are kept. yolox_nano.onnx is not exported: docs/benchmarks.md says where it is from.
"""

import io
import itertools
import os
import subprocess
import sys
import wave
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from trtbuild import exporters

FOLDER = Path(os.environ["MODELS"])
SENTENCES = (Path(__file__).parents[1] / "recipes/data/sentences.txt").read_text().splitlines()
WHISPER, TOKENS, UNSEEN_SPEECH = "openai/whisper-tiny", 48, range(96, 128, 2)
NAMES = (
    "Ada Okafor, Lars Nygaard, Mei Tanaka, Pedro Alves, Nadia Rahman, Tom Whitfield, Irina Volkova",
    "Siemens, the Red Cross, Reuters, Air Canada, the World Bank, Toyota, Unesco, Ajax, the BBC",
    "Lisbon, Nairobi, New Zealand, Ohio, Osaka, Buenos Aires, Wales, Cairo, Lake Geneva, Peru, Delhi",
)


def fixed(model: torch.nn.Module, path: str, name: str, shape: list[int], outputs: list[str]) -> None:
    """A transformers model with one static input, giving its first outputs."""

    class Outputs(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return self.model(values)[: len(outputs)]

    names = {"input_names": [name], "output_names": outputs}
    torch.onnx.export(Outputs().eval(), (torch.zeros(shape),), path, opset_version=17, dynamo=False, **names)


def detr(path: str) -> None:
    kind = transformers.AutoModelForObjectDetection
    model = kind.from_pretrained("facebook/detr-resnet-50", attn_implementation="eager")
    fixed(model, path, "image", [1, 3, 384, 384], ["logits", "boxes"])


def whisper(path: str) -> None:
    model = transformers.WhisperModel.from_pretrained(WHISPER, attn_implementation="eager")
    fixed(model.encoder, path, "mel", [1, 80, 3000], ["hidden"])


def whisper_decoder(path: str) -> None:
    """From the encoder's output and a transcript to its guess at each next token. It only scores the encoder."""

    class Guesses(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.whole = transformers.WhisperForConditionalGeneration.from_pretrained(
                WHISPER, attn_implementation="eager"
            )

        def forward(self, hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
            given = {"decoder_input_ids": tokens, "decoder_attention_mask": torch.ones_like(tokens)}
            return self.whole(encoder_outputs=(hidden,), use_cache=False, **given).logits.argmax(-1)

    example = torch.zeros(1, 1500, 384), torch.ones(1, TOKENS, dtype=torch.int64)
    torch.onnx.export(Guesses().eval(), example, path, input_names=["hidden", "tokens"], opset_version=17, dynamo=False)


def transcripts(path: str) -> None:
    tokenizer = transformers.WhisperTokenizer.from_pretrained(WHISPER, language="en", task="transcribe")
    texts = [f" {spoken(start)}" for start in UNSEEN_SPEECH]
    np.save(path, tokenizer(texts, padding="max_length", max_length=TOKENS, return_tensors="np").input_ids)


def spoken(start: int) -> str:
    return " ".join(SENTENCES[start : start + 2])


def speech(path: str, starts: range) -> None:
    """Spectrograms of two sentences each, in several synthetic voices."""
    clips = []
    for start in starts:
        voice = ("en-us", "en-gb", "en-us+f3", "en-gb+f2", "en-gb-scotland")[start % 5]
        words = ["espeak-ng", "--stdout", "-v", voice, "-s", "150", spoken(start)]
        with wave.open(io.BytesIO(subprocess.run(words, capture_output=True, check=True).stdout)) as sound:
            values = np.frombuffer(sound.readframes(1 << 24), np.int16) / 32768
            times = np.arange(0, len(values), sound.getframerate() / 16000)
        clips.append(np.interp(times, np.arange(len(values)), values))
    extract = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    np.save(path, extract(clips, sampling_rate=16000, return_tensors="np").input_features)


def quotations(path: str, lines: range) -> None:
    """Sentences that each name a person, an organisation and a place."""
    people, bodies, places = (itertools.cycle(each.split(", ")) for each in NAMES)
    said = [f"{next(people)} of {next(bodies)} said in {next(places)}: {sentence}\n" for sentence in SENTENCES]
    Path(path).write_text("".join(said[line] for line in lines))


def tiny(path: str) -> None:
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(784, 10)
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(nn.Sequential(*layers), (torch.zeros(1, 3, 32, 32),), path, dynamo=False, **names)


WRITERS = {
    "resnet18.onnx": partial(exporters.timm, name="resnet18.a1_in1k"),
    "resnet50.onnx": partial(exporters.timm, name="resnet50.a1_in1k"),
    "mobilenetv3.onnx": partial(exporters.timm, name="mobilenetv3_large_100.ra_in1k"),
    "efficientnet_b0.onnx": partial(exporters.timm, name="efficientnet_b0.ra_in1k"),
    "densenet121.onnx": partial(exporters.timm, name="densenet121.ra_in1k"),
    "vit_b16.onnx": partial(exporters.transformers, name="google/vit-base-patch16-224", task="ImageClassification"),
    "distilbert_sst2.onnx": partial(
        exporters.transformers, name="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ),
    "bert_ner.onnx": partial(exporters.transformers, name="dslim/bert-base-NER", task="TokenClassification"),
    "detr.onnx": detr,
    "whisper.onnx": whisper,
    "speech_calibration.npy": partial(speech, starts=range(0, 96, 2)),
    "speech_validation.npy": partial(speech, starts=UNSEEN_SPEECH),
    "speech_transcripts.npy": transcripts,
    "whisper_decoder.onnx": whisper_decoder,
    "names_calibration.txt": partial(quotations, lines=range(96)),
    "names_validation.txt": partial(quotations, lines=range(96, 128)),
    "tiny.onnx": tiny,
}

if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for file, write in WRITERS.items():
        if Path(file).stem in (sys.argv[1:] or [Path(file).stem]) and not (FOLDER / file).exists():
            write(str(FOLDER / file))
            print(FOLDER / file)

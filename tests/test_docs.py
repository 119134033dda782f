"""The manual's examples run, its links lead somewhere, and its reference is the schema's."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import jsonschema
import onnx
import pytest
import tokenizers
import yaml
from kit import ROOT, classifier, graph, pictures

from trtbuild.recipe import reference

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
NET = """
model: {path: model.onnx}
inputs: {image: {shape: [1, 3, 16, 16], image: {preset: torchvision}}}
calibration: {data: images}
"""


def write_detector_and_encoder():
    runpy.run_path(str(ROOT / "recipes/small_models.py"))["yolo"]("yolo.onnx")
    lines = shutil.copy(ROOT / "recipes/data/sentences.txt", "sentences.txt")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.train([lines], tokenizers.trainers.WordLevelTrainer(vocab_size=500, special_tokens=["[PAD]", "[UNK]"]))
    tokenizer.save("tokenizer.json")
    body = "e = Gather(table, input_ids)  h = MatMul(e, wa)  r = Relu(h)  y = MatMul(r, wb)"
    weights = {"table": (500, 64), "wa": (64, 64), "wb": (64, 64)}
    onnx.save(graph("(int64[n,t] input_ids) => (float[n,t,64] y)", body, **weights), "encoder.onnx")


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.stem)
def test_the_examples_run(project, page):
    """Blocks marked `sh`, `python` or `yaml` and nothing more, in order. A first line `# name.yaml` names a file."""
    onnx.save(classifier("batch"), "model.onnx")
    pictures(Path("images"), 48)
    Path("net.yaml").write_text(NET)
    if page.stem == "walks":
        write_detector_and_encoder()
    for language, text in re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            exec(text, {})
        elif named := re.match(r"# (\w+\.yaml)\n", text):
            Path(named[1]).write_text(text)
        elif language == "yaml":
            jsonschema.validate(yaml.safe_load(text), reference.json_schema())
        for line in text.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line.partition(" > ")[0], comments=True)
            said = project.process(*words)
            assert program == "trtbuild" and said.returncode == 0, (line, said.stderr)


@pages
def test_links_lead_to_pages_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text("latin-1"), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_reference_is_the_schemas():
    assert (ROOT / "docs/reference.md").read_text() == reference.page(), "Run scripts/write-reference."

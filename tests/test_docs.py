"""Every snippet in the docs and every recipe runs, with tiny stand-ins saved under the real names."""

import json
import re
import runpy
import shlex
import string
from pathlib import Path

import pytest
import yaml

from covey.cli import main
from tests import tiny, vision
from tests.rollout.test_turns import TOOL_TEMPLATE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def stand_in(name, labels=None):
    words = tiny.text_tokenizer()
    words.chat_template = TOOL_TEMPLATE
    sizes = {"vocab_size": len(words), "max_position_embeddings": 1024}
    if labels:
        sizes |= {"num_labels": len(labels), "id2label": dict(enumerate(labels)), "pad_token_id": 0}
    tiny.saved(name, (tiny.classifier if labels else tiny.model)(**sizes), words)


def write_rows(path, column="prompt"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(
        "".join(json.dumps({column: f"{n} + 1 =", "answer": f"#### {n + 1}"}) + "\n" for n in range(4))
    )


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "Qwen/Qwen2.5-1.5B-Instruct",
    ):
        stand_in(name)
    stand_in(SENTIMENT, ["NEGATIVE", "POSITIVE"])
    write_rows("prompts.jsonl")
    Path("charts").mkdir()
    vision.picture().save("charts/a.png")
    Path("charts/rows.jsonl").write_text(json.dumps({"prompt": "How many bars?", "image": "a.png", "answer": "4"}))
    Path("sums.csv").write_text("Question;Answer\n1 + 1;2\n")


def stand_in_that_sees(example):
    """Only where it is named, since a test that builds it may be skipped."""
    if (name := "HuggingFaceTB/SmolVLM-256M-Instruct") in example:
        vision.saved(name, "idefics3", letters=string.printable)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_snippets_run(page):
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    stand_in_that_sees(Path("page.py").read_text())
    runpy.run_path("page.py")


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("covey ")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_run(page):
    stand_in_that_sees(str(commands(page)))
    for words in commands(page):
        assert main(words) == 0, words


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_takes_a_step(path):
    recipe, text = yaml.safe_load(path.read_text()), path.read_text()
    assert "run at full size" in text.lower()
    stand_in(recipe["model_name_or_path"])
    if "reward_model_path" in recipe:
        stand_in(recipe["reward_model_path"], ["score"])
    write_rows("rows.jsonl", recipe.get("prompt_column", "prompt"))
    kind = re.search(r"covey (\w+) --config recipes/" + re.escape(path.name), text)[1]
    flags = "--dataset_name rows.jsonl --eval_dataset_name rows.jsonl --max_steps 1"
    flags += " --max_completion_length 8 --prompts_per_step 2"
    assert main([kind, "--config", str(path), *flags.split(), "--deepspeed", "null", "--dataset_config", "null"]) == 0
    line = json.loads((Path(recipe["output_dir"]) / "metrics.jsonl").read_text().splitlines()[0])
    assert (
        line["step"] == 1
        and line["skipped_steps"] == 0
        and line["divergence" if kind == "distill" else "reward"] is not None
    )


def test_the_options_page_is_current():
    assert runpy.run_path(str(ROOT / "docs/make_options.py"))["page"]() + "\n" == (ROOT / "docs/options.md").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_to_a_heading_in_it():
    broken = []
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"docs/{page.name}" not in readme.read_text()] == []

"""Rows with pictures become the processor's own ids, and are measured at the start without it."""

import base64
import gc
import io
import json

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from tokenizers import processors

from covey import UsageError, prepare_multimodal_messages
from covey.compat.mixture import DatasetMixtureConfig, mixed
from covey.console import log
from covey.data.encoding import PromptEncoder, is_unwritten
from covey.data.picture_ids import PictureEncoder
from covey.data.picture_rows import PictureFinder
from covey.data.rows import load_split, open_rows
from covey.data.stream import PromptStream
from covey.models.processors import tokenizer_of
from covey.pictures import Pictures, PictureToken, pictures_in, plain_ids
from tests import tiny, vision
from tests.data.test_images import stored
from tests.data.tiny import Stream
from tests.vision import ask, picture, user

A, B = picture(0, 40, 16), picture(1, 24, 32)
SYSTEM = {"role": "system", "content": "be brief"}


def encoder(processor=None, context=512, **options):
    processor = processor or vision.processor("qwen3_vl")
    pictures = PictureEncoder(processor, processor.image_token_ids)
    sees = {"pictures": pictures, "finder": PictureFinder(model_sees=True, has_pictures=True)}
    return PromptEncoder(tokenizer_of(processor), context=context, **sees, **options)


def stream(rows, processor=None, shuffle=False, **options):
    return PromptStream(open_rows(rows), encoder(processor, **options), shuffle=shuffle, seed=0)


def own_ids(processor, chat, **options):
    options = {"add_generation_prompt": True} | options
    chat = [
        each if isinstance(each["content"], list) else user(each["content"]) | {"role": each["role"]} for each in chat
    ]
    return processor.apply_chat_template([chat], tokenize=True, return_dict=True, **options)["input_ids"][0]


def shown(prompt):
    return [image.tobytes() for pictures in pictures_in(prompt.ids) for image in pictures.images]


def pixels(*images):
    return [image.tobytes() for image in images]


@pytest.fixture
def runs(monkeypatch):
    """Of the processor."""
    texts = []
    processed = Pictures.processed
    monkeypatch.setattr(Pictures, "processed", lambda self, given: texts.append(self.text) or processed(self, given))
    return texts


@pytest.mark.parametrize("family", vision.FAMILIES[:4])
def test_the_ids_are_the_processors(family):
    processor = vision.processor(family)
    answer = {"role": "assistant", "content": "a cat"}
    cases = [
        (ask("what?", image=A), [user(A, "what?")]),
        (ask("what?", images=[B, A]), [user(B, A, "what?")]),
        (ask("what?", images=[], image=A), [user(A, "what?")]),
        (ask("what?", images=[B], image=A), [user(B, "what?")]),
        (ask("what?", images=None, image=None), [user("what?")]),
        (ask("", image=A), [user(A, "")]),
        ({"prompt": [user("what?")], "image": A}, [user(A, "what?")]),
        ({"prompt": [user(A, "or", None, None)], "images": [B, A]}, [user(A, "or", B, A)]),
        (
            {"prompt": [SYSTEM, *ask("x")["prompt"], answer, user("y")], "image": A},
            [SYSTEM, user(A, "x"), answer, user("y")],
        ),
        ({"prompt": [user(A), answer, user(B, "and?")]}, [user(A), answer, user(B, "and?")]),
    ]
    for row, chat in cases:
        prompts = stream([row], processor)
        (prompt,) = prompts.take(1)
        assert plain_ids(prompt.ids) == list(own_ids(processor, chat))
        assert vision.PLACEHOLDER not in prompt.ids and prompts.lengths.tolist() == [len(prompt.ids)]
        parts = [part for message in chat if isinstance(message["content"], list) for part in message["content"]]
        assert shown(prompt) == pixels(*(part["image"] for part in parts if "image" in part))


def test_each_spelling_of_a_part_is_read(tmp_path):
    A.save(path := tmp_path / "a.png")
    text = base64.b64encode(path.read_bytes()).decode()
    url = f"data:image/png;base64,{text}"
    parts = [{"type": "image", key: value} for key, value in {"path": str(path), "url": url, "base64": text}.items()]
    parts += [{"type": "image_url", "image_url": value} for value in (url, {"url": url, "detail": "low"})]
    parts += [{"image": path}, {"type": "image", "text": None, "image": {"bytes": path.read_bytes(), "path": None}}]
    for part in parts:
        prompt = encoder().encode({"prompt": [{"role": "user", "content": [part]}]}, "row")
        assert shown(prompt) == pixels(A) and prompt.content == [user(A)]


@pytest.mark.parametrize("in_template", [False, True])
def test_there_is_one_bos_and_the_templates_options_count(in_template):
    processor = vision.processor("llava")
    adds_bos = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", tiny.BOS)])
    processor.tokenizer.backend_tokenizer.post_processor = adds_bos
    only_parts = vision.template("<image>").replace("m.content is string", "false")
    processor.chat_template = "<bos>" * in_template + "{{ tools[0].name if tools }}{{ mood }}" + only_parts
    options = {"system_prompt": "be brief", "tools": [{"name": "saw"}], "chat_template_kwargs": {"mood": "glad"}}
    for row, last in [({"prompt": "what?", "image": A}, user(A, "what?")), ({"prompt": "what?"}, user("what?"))]:
        ids = plain_ids(encoder(processor, **options).encode(row, "row").ids)
        assert ids == list(own_ids(processor, [SYSTEM, last], tools=options["tools"], mood="glad"))
        assert ids.count(tiny.BOS) == 1 and processor.decode(ids).startswith("<bos>sawglad<user>be brief")


@pytest.mark.parametrize("family", vision.FAMILIES[:4])
def test_a_placeholder_that_the_text_spells_is_a_plain_token(family):
    processor = vision.processor(family)
    for spelt in (processor.image_token, processor.tokenizer.convert_ids_to_tokens(vision.PLACEHOLDER)):
        prompts = stream([{"prompt": [user(f"is {spelt}", A, f"<eos>{spelt}")]}, ask(spelt)], processor)
        prompt, without = prompts.take(2)
        plain = processor.tokenizer.convert_tokens_to_ids(spelt)
        wanted = own_ids(processor, [user("is z", A, "<eos>z")])
        z = processor.tokenizer.convert_tokens_to_ids("z")
        assert plain_ids(prompt.ids) == [plain if token == z else token for token in wanted]
        assert [isinstance(token, PictureToken) for token in prompt.ids] == [
            token == vision.PLACEHOLDER for token in wanted
        ]
        assert without.ids == [2, plain, 0, 3] and prompts.lengths.tolist() == [len(wanted), 4]


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"prompt": [user(None, None, "x")], "image": A}, "1 pictures in its image column, but 2 empty"),
        ({"prompt": [user(None, "x")], "images": [A, B]}, "2 pictures in its image column, but 1 empty"),
        ({"prompt": [user(None, "x")]}, "0 pictures in its image column, but 1 empty"),
        ({"prompt": "x", "image": A}, "plain text.*as_chat"),
        ({"input_ids": [9], "image": A}, "a picture and input_ids"),
        ({"prompt": [{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}]}, "no video or audio"),
        ({"prompt": [{"role": "user", "content": [{"type": "audio", "text": ""}]}]}, "no video or audio"),
        (ask("x", images=[A] * 1001), "limit of 1,000 pictures"),
        (ask("x", image="a cat"), "'a cat', which does not exist"),
        (ask("x", image=picture(0, 900, 4)), "900 x 4, which the processor refuses"),
    ],
)
def test_a_faulty_row_is_refused_at_the_start(row, fault):
    with pytest.raises(UsageError, match=f"row 2 .*{fault}"):
        stream([ask("x"), row])


def test_a_template_that_drops_pictures_is_refused():
    processor = vision.processor()
    processor.chat_template = vision.template("")
    with pytest.raises(UsageError, match=r"row 1 .* wrote 0 slots"):
        stream([ask("x", image=A)], processor)


def test_a_row_of_a_picture_alone_leaves_its_words_to_an_environment():
    prompt = encoder(may_be_blank=True).encode({"prompt": None, "image": A}, "row")
    assert is_unwritten(prompt.content) and shown(prompt) == pixels(A)


# Lengths


def sized_rows(count):
    sizes = np.random.RandomState(0).randint(8, 60, (count, 2)).tolist()
    return [ask("what is this?", image=picture(0, *size)) for size in sizes]


@pytest.mark.parametrize("family", vision.FAMILIES[:4])
def test_lengths_are_known_with_few_runs_of_the_processor_and_no_picture_is_held(family, runs):
    prompts = stream(sized_rows(60), vision.processor(family))
    gc.collect()
    assert len(runs) <= 12 and not any(type(each) is Pictures and each.text in runs for each in gc.get_objects())
    runs.clear()
    assert [len(prompt.ids) for prompt in prompts.take(60)] == prompts.lengths.tolist() and len(runs) == 60


@pytest.mark.parametrize("own_count", [None, 7])
def test_a_processor_whose_own_count_is_missing_or_wrong_is_run(own_count):
    processor = vision.processor("qwen3_vl")
    processor._get_num_multimodal_tokens = lambda **_: own_count and type("Told", (), {"num_image_tokens": [7]})
    prompts = stream(sized_rows(30), processor)
    assert [len(prompt.ids) for prompt in prompts.each()] == prompts.lengths.tolist()


def test_rows_are_skipped_by_their_true_lengths():
    rows = sized_rows(20)
    lengths = stream(rows).lengths.tolist()
    for limit in sorted(set(lengths))[::3]:
        for options in ({"max_prompt_length": limit}, {"context": limit + 1}):
            prompts = stream(rows, overlong_prompts="skip", **options)
            assert [len(each.ids) for each in prompts.take(prompts.size)] == [n for n in lengths if n <= limit]


def test_a_cut_takes_text_and_leaves_each_picture_whole():
    processor = vision.processor("qwen3_vl")
    row = {"prompt": [SYSTEM, user("abcdefghijklmnop", A, "qrs", B, "tuv")]}
    whole = len(own_ids(processor, row["prompt"]))
    for fewer, chat in [(2, user("cdefghijklmnop", A, "qrs", B, "tuv")), (20, user(A, B, "uv"))]:
        prompts = stream([row], max_prompt_length=whole - fewer)
        (prompt,) = prompts.take(1)
        assert plain_ids(prompt.ids) == list(own_ids(processor, [SYSTEM, chat])) and shown(prompt) == pixels(A, B)
        assert prompt.content == row["prompt"] and (prompts.cut, prompts.lengths[0]) == (1, whole - fewer)
    with pytest.raises(UsageError, match=r"row 1 .* a picture is never cut"):
        stream([row], max_prompt_length=whole - 30)
    with pytest.raises(UsageError, match=f"row 1 .* {whole} tokens, which leaves no room.*processor_kwargs"):
        stream([row], context=whole)


def test_a_long_text_beside_a_picture_is_found_to_be_cut_without_the_processor(runs):
    prompts = stream([ask("a" * 90 + "xyz", image=A)] * 5, max_prompt_length=40)
    assert len(runs) == 1 and prompts.cut == 5
    assert [len(prompt.ids) for prompt in prompts.each()] == prompts.lengths.tolist() == [40] * 5


# Datasets


def test_every_kind_of_dataset_gives_the_same_prompts_and_keeps_its_column():
    rows = [ask("what?", image=A), ask("none", image=None), ask("and?", image=B)]
    table = datasets.Dataset.from_list(rows)
    listed = datasets.Dataset.from_list(
        [ask(words, images=images) for words, images in [("what?", [A]), ("none", []), ("and?", [B])]]
    )
    numbers = datasets.Dataset.from_dict({"at": range(3)})
    kinds = [
        (rows, Image.Image),
        (Stream(rows), Image.Image),
        (table, Image.Image),
        (table.select([2, 1, 0]).select([2, 1, 0]), Image.Image),
        (table.to_iterable_dataset(), Image.Image),
        (table.with_transform(lambda batch: batch | {"image": [x and x.copy() for x in batch["image"]]}), Image.Image),
        (table.cast_column("image", datasets.Image(decode=False)), dict),
        (table.with_format("numpy", columns=["image"], output_all_columns=True), np.ndarray),
        (
            numbers.with_transform(lambda batch: {key: [rows[n][key] for n in batch["at"]] for key in rows[0]}),
            Image.Image,
        ),
        ([row | {"image": row["image"] and torch.tensor(np.array(row["image"]))} for row in rows], torch.Tensor),
        (listed, type(None)),
    ]
    wanted = [prompt.ids for prompt in stream(rows).take(3)]
    for dataset, kind in kinds:
        prompts = stream(dataset).take(3)
        assert [prompt.ids for prompt in prompts] == wanted and isinstance(prompts[0].columns.get("image"), kind)
        assert [prompt.content for prompt in prompts] == [[user(A, "what?")], [user("none")], [user(B, "and?")]]
    assert table.features["image"].decode


@pytest.mark.parametrize(
    ("cell", "fault"),
    [
        ({"path": "gone.png", "bytes": None}, "'gone.png', which does not exist"),
        ({"path": "half.png", "bytes": stored(A)[:60]}, "'half.png', which is damaged"),
        ({"path": "http://127.0.0.1:1/a.png", "bytes": None}, "is a URL"),
    ],
)
def test_a_datasets_own_decoding_does_not_hide_the_row(cell, fault):
    table = datasets.Dataset.from_list([ask("x", images=[each]) for each in ({"path": None, "bytes": stored(A)}, cell)])
    with pytest.raises(UsageError, match=f"row 2 .*{fault}"):
        stream(table.cast_column("images", datasets.List(datasets.Image())))


def test_in_a_file_paths_start_from_it_and_columns_become_pictures(tmp_path, monkeypatch):
    (tmp_path / "data/in").mkdir(parents=True)
    A.save(tmp_path / "data/in/a.png")
    B.save(tmp_path / "data/b b.bmp")
    rows = [{"prompt": "x", "image": "in/a.png"}, {"prompt": "y", "images": ["b b.bmp", "in/a.png"]}, {"prompt": "z"}]
    files = {
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "a.json": json.dumps([{"prompt": [user("in/a.png", "x")]}, *rows[1:]]).replace(
            '"text", "text": "in', '"image", "path": "in'
        ),
        "a.csv": "Prompt,Image,Images\nx,in\\a.png ,\ny,,\"['b b.bmp', 'in/a.png']\"\nz, ,[]\n",
        "a.tsv": 'prompt\timages\nx\tin/a.png\ny\t["b b.bmp", "in/a.png"]\nz\t\n',
    }
    for name, text in files.items():
        (tmp_path / "data" / name).write_text(text)
    cells = [[{"bytes": stored(A), "path": None}], [{"bytes": None, "path": x} for x in rows[1]["images"]], None]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": list("xyz"), "images": cells}), tmp_path / "data/a.parquet")
    for name in [*files, "a.parquet"]:
        monkeypatch.chdir(tmp_path)
        prompts = stream(f"data/{name}", as_chat=True)
        monkeypatch.chdir("/")
        first, second, _ = drawn = prompts.take(3)
        assert list(map(shown, drawn)) == [pixels(A), pixels(B, A), []] and second.columns["images"] == [B, A]
        assert name != "a.jsonl" or first.columns["image"] == A


def test_digests_follow_the_pixels_and_not_the_folder(tmp_path):
    def digests(folder, image):
        folder.mkdir()
        image.save(folder / "a.png")
        (folder / "a.jsonl").write_text(json.dumps(ask("x", image="a.png")))
        found = [
            stream(folder / "a.jsonl"),
            stream([ask("x", image=image.copy())]),
            stream([{"prompt": [user(image.copy())]}]),
        ]
        return [each for prompts in found for each in (prompts.fingerprint, *prompts.column_digests.values())]

    first = digests(tmp_path / "first", A)
    assert first == digests(tmp_path / "moved", A)
    assert set(first).isdisjoint(digests(tmp_path / "changed", picture(5, *A.size)))


def test_a_stream_resumes_only_with_the_pictures_that_it_gave():
    def rows(second):
        return Stream([ask("x", image=np.array(image)) for image in (A, second, A, B)])

    unbroken = stream(rows(B))
    unbroken.take(2)
    resumed = stream(rows(B))
    resumed.resume(unbroken.state_dict())
    with pytest.raises(UsageError, match="other prompts"):
        stream(rows(picture(7, *B.size))).resume(unbroken.state_dict())
    assert [each.ids for each in resumed.take(3)] == [each.ids for each in unbroken.take(3)]


def test_a_stream_that_cannot_decode_a_picture_names_the_row():
    table = datasets.Dataset.from_list([ask("x", image={"path": None, "bytes": data}) for data in (stored(A), b"x")])
    prompts = stream(table.cast_column("image", datasets.Image()).to_iterable_dataset())
    with pytest.raises(UsageError, match=r"row 2 .* missing or damaged"):
        prompts.take(2)


def test_strings_are_pictures_once_one_names_a_picture(tmp_path, monkeypatch):
    A.save(tmp_path / "0001", "PNG")
    (tmp_path / "Dockerfile").write_text("FROM debian")
    said = []
    monkeypatch.setattr(log, "warning", said.append)
    finder = PictureFinder(model_sees=True)
    assert finder.column_of({"Photo": "a.JPG", "note": "a cat", "masks": [A]}, "row 1", tmp_path) is None
    assert ["Photo" in line for line in said] == [True, False] and "masks" in said[1]
    cells = {"a cat": None, "Dockerfile": None, 7: None, "0001": "image", "gone.jpeg": "image", "https://a/b": "image"}
    assert {cell: finder.column_of({"image": cell}, "row 2", tmp_path) for cell in cells} == cells


def test_a_cell_that_is_no_string_or_number_is_a_picture_and_any_other_is_told_of(said):
    finder = PictureFinder(model_sees=True)
    nested = np.array(A).tolist()
    for cell in (nested, io.BytesIO(), {"url": "a"}, base64.b64encode(stored(A, "BMP")).decode()):
        assert finder.column_of({"image": cell}, "row 1", None) == "image"
    assert [finder.column_of({"image": cell}, "row 2", None) for cell in ("gone/1", "gone/2")] == [None, None]
    assert len(said.messages) == 1 and "gone/1" in said.text
    rows = [ask("x", image=nested), ask("x", images=[nested, np.array(B).tolist()])]
    wanted = [ask("x", image=A), ask("x", images=[A, B])]
    assert [each.ids for each in stream(rows).each()] == [each.ids for each in stream(wanted).each()]


def test_beside_filled_parts_the_column_is_for_rewards():
    (prompt,) = stream([{"prompt": [user(A, "x")], "image": B}]).each()
    assert prompt.content == [user(A, "x")] and prompt.columns == {"image": B}


@pytest.mark.parametrize("streaming", [False, True])
def test_paths_start_from_the_files_of_a_folder_or_a_mixture(streaming, tmp_path):
    for name, image in {"a": A, "b": B}.items():
        (folder := tmp_path / name / "data").mkdir(parents=True)
        image.save(folder / "x.png")
        (folder / "train.jsonl").write_text(json.dumps(ask("x", image="x.png")))
    entries = [{"path": "json", "data_files": str(tmp_path / name / "data/train.jsonl")} for name in "ab"]
    both = mixed(DatasetMixtureConfig(entries, streaming), with_folders=True)["train"]
    assert [prompt.columns for prompt in stream(both).take(2)] == [{"image": A}, {"image": B}]
    (tmp_path / "a/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: data/*.jsonl\n---")
    assert stream(load_split(str(tmp_path / "a"), streaming=streaming)).take(1)[0].columns == {"image": A}


def test_trls_helper_fills_a_chat_and_leaves_the_original():
    chat = [SYSTEM, user("what?"), {"role": "assistant", "tool_calls": []}]
    system = {"role": "system", "content": user("be brief")["content"]}
    assert prepare_multimodal_messages(chat, [A, B]) == [system, user(A, B, "what?"), chat[2]]
    assert prepare_multimodal_messages([user(A, "or", None)], images=[B]) == [user(A, "or", B)]
    assert prepare_multimodal_messages(chat) == [system, *chat[1:]] and chat[:2] == [SYSTEM, user("what?")]
    with pytest.raises(ValueError, match="0 pictures"):
        prepare_multimodal_messages([user(None)])

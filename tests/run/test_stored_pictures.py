"""Pictures in checkpoints and in the run folder."""

import base64
import io
import json
import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image

from covey import UsageError
from covey.pictures import Pictures, pictures_in
from covey.report.thumbnails import stored_thumbnails
from covey.run import thumbnails, trackers
from covey.run.folder import RunFolder
from covey.run.stored_pictures import PictureReader, PictureWriter
from tests import tiny, vision
from tests.rollout import seeing
from tests.run.test_resume import StopAt
from tests.vision import picture


def test_ids_come_back_with_their_very_pixels_which_are_stored_once():
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8))
    pair = Pictures([noise, picture(1)], "two").marked([9, 4, 4, 8, 4], [4])
    asked, again = (Pictures([noise], text).marked([4, 4], [4]) for text in ("asked", "again"))
    rows = [[*pair, 4, *asked, *asked, 7], [*again, *pair], [5, 4]]
    writer = PictureWriter()
    saved = json.loads(json.dumps([writer.stored("ids", ids) for ids in rows]))
    assert saved[0]["ids"] == [9, 4, 4, 8, 4, 4, 4, 4, 4, 4, 7] and saved[2] == {"ids": [5, 4]}
    assert sum(isinstance(value, torch.Tensor) for value in writer.tensors().values()) == 3
    read = [PictureReader(writer.tensors()).ids("ids", each) for each in saved]
    assert read == rows and [pictures.text for pictures in pictures_in(read[1])] == ["again", "two"]
    assert seeing.pixels(pictures_in(read[0])[0].images) == seeing.pixels([noise, picture(1)])


CASES = {
    "inside a rollout": {"num_iterations": 3, "beta": 0.1},
    "inside a rollout with replies": {"num_iterations": 3, "environment": seeing.Slides, "max_turn_length": 3},
    "ahead": {"max_staleness": 1},
}


@pytest.mark.parametrize("case", seeing.slow_but_for({"inside a rollout with replies", "ahead"}, CASES))
def test_a_resume_is_exact(case, tmp_path):
    def run(name, resume=None, **more):
        options = {"max_steps": 3, "max_completion_length": 250, "max_turn_length": None} | CASES[case] | more
        options |= {} if "environment" in options else {"max_completion_length": 6}
        trainer = seeing.trainer("qwen3_vl", "grpo", tmp_path / name, **options)
        trainer.train(resume)
        return trainer

    def last_logged(name):
        groups = map(json.loads, (tmp_path / name / "completions.jsonl").read_text().splitlines())
        stored = stored_thumbnails(tmp_path / name)
        return [(group, [stored[each] for each in group["pictures"]]) for group in groups if group["step"] == 3]

    whole = run("whole", save_strategy="steps", save_steps=1)
    resumed = run("elsewhere", tmp_path / "whole" / "checkpoint-1", callbacks=[StopAt(3)])
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)
    assert last_logged("elsewhere") == last_logged("whole") != []


def test_a_resume_refuses_a_processor_that_sizes_the_stored_pictures_another_way(tmp_path):
    options = {"num_iterations": 2, "max_steps": 2, "max_turn_length": None, "max_completion_length": 2}
    seeing.trainer("qwen3_vl", "grpo", tmp_path, callbacks=[StopAt(1)], **options).train()
    processor = vision.processor("qwen3_vl")
    processor.image_processor.size = {"shortest_edge": 64, "longest_edge": 256}
    with pytest.raises(UsageError, match="another number of tokens"):
        seeing.trainer("qwen3_vl", "grpo", tmp_path, processing_class=processor, **options).train(True)


def group_of(*images):
    return {"prompt": [vision.user(*images)], "pictures": list(images), "completions": []}


def test_a_thumbnail_is_small_and_is_stored_once(tmp_path):
    folder, large = RunFolder(tmp_path), Image.new("RGB", (2000, 1000), "red")
    for step in range(3):
        folder.write_completions(step, "train", [group_of(large.copy(), Image.new("RGB", (3000, 2)))])
    small = [Image.open(io.BytesIO(base64.b64decode(jpeg))) for jpeg in stored_thumbnails(tmp_path).values()]
    assert [image.size for image in small] == [(192, 96), (192, 1)]
    assert small[0].getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
    assert len((tmp_path / "thumbnails.jsonl").read_text().splitlines()) == 2


def test_a_full_file_keeps_the_first_thumbnails_and_the_latest(tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "MOST_BYTES", 20_000)
    names = []
    for seed in range(60):
        names += thumbnails.filed([group_of(picture(seed))], tmp_path)[0]["pictures"]
        assert {names[0], *names[-3:]} <= stored_thumbnails(tmp_path).keys()
        assert (tmp_path / "thumbnails.jsonl").stat().st_size <= 20_000
    thumbnails.filed([group_of(*map(picture, range(100, 200)))], tmp_path)
    assert (tmp_path / "thumbnails.jsonl").stat().st_size <= 20_000 and names[20] not in stored_thumbnails(tmp_path)


def test_a_torn_line_costs_no_later_thumbnail(tmp_path):
    thumbnails.filed([group_of(picture(0), picture(1))], tmp_path)
    path = tmp_path / "thumbnails.jsonl"
    path.write_bytes(path.read_bytes()[:-50])
    (group,) = thumbnails.filed([group_of(picture(0), picture(1), picture(2))], tmp_path)
    assert list(stored_thumbnails(tmp_path)) == group["pictures"]


def test_a_run_on_text_has_no_such_file(tmp_path):
    RunFolder(tmp_path).write_completions(1, "train", [{"prompt": "a", "completions": [{"text": "b"}]}])
    assert [path.name for path in tmp_path.iterdir()] == ["completions.jsonl"]


def test_a_trackers_table_says_that_there_is_a_picture(monkeypatch):
    logged = []
    monkeypatch.setitem(sys.modules, "trackio", types.SimpleNamespace(log=logged.append, Table=dict))
    row = {"text": "a", "rewards": {}, "extra": {"crop": picture(1)}, "advantage": 0.0}
    trackers.log_completions([type("TrackioCallback", (), {})()], 1, [group_of(picture(0)) | {"completions": [row]}], 0)
    (cells,) = logged[0]["completions"]["dataframe"].to_dict("records")
    assert "[picture]" in cells["prompt"] and "[picture]" in cells["crop"] and "PIL" not in str(cells)

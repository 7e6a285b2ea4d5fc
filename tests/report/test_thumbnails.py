import json

from covey.report import thumbnails
from covey.run.folder import RunFolder
from tests import vision
from tests.report.runs import append, group, healthy, page_data, refreshed, write_run
from tests.vision import picture


def with_pictures(step, prompt, reply):
    logged = group(step, [vision.user(prompt, "What is this?")]) | {"pictures": [prompt]}
    turns = [{"role": "assistant", "text": "zoom"}, {"role": "tool", "text": "[picture]", "pictures": [reply, prompt]}]
    logged["completions"][1]["turns"] = turns
    return logged


def run_with(folder, *groups):
    write_run(folder, healthy())
    for each in groups:
        RunFolder(folder).write_completions(each["step"], "train", [each])
    return folder


def tampered(folder):
    """Its last group names all manner of things, of which only the last is a thumbnail."""
    run_with(folder, with_pictures(1, picture(0), picture(1)))
    picture(2).save(folder / "beside.jpg")
    jpegs = ["beside.jpg", '/9j/"><img src="beside.jpg">', "/9j/AAAA\n", 7, "PHN2Zy8+"]
    append(folder / "thumbnails.jsonl", [*({"name": f"n{i}", "jpeg": x} for i, x in enumerate(jpegs)), [], None])
    sound = json.loads((folder / "thumbnails.jsonl").read_text().splitlines()[0])["name"]
    names = ["beside.jpg", "__proto__", 0, {"a": 1}, "n0", "n1", "n2", "n3", "n4", sound]
    logged = group(2) | {"pictures": names}
    logged["completions"][0] |= {"prompt": "own", "pictures": "beside.jpg"}
    append(folder / "completions.jsonl", [logged])
    return folder


def data_of(folder):
    return page_data(refreshed(folder))


def test_a_page_holds_each_thumbnail_once(tmp_path):
    data = data_of(run_with(tmp_path / "run", *(with_pictures(step, picture(0), picture(step)) for step in (1, 2))))
    assert sorted(data["thumbnails"]) == sorted(thumbnails.stored_thumbnails(tmp_path / "run").values())
    assert [(each["prompt"], each["pictures"]) for each in data["groups"]] == [
        ("user: [picture]\nWhat is this?", [0])
    ] * 2
    assert [each["completions"][0]["turns"][1]["pictures"] for each in data["groups"]] == [[2, 0], [1, 0]]


def test_a_full_page_has_the_prompts_of_the_runs_two_ends(tmp_path, monkeypatch):
    run = run_with(tmp_path / "run", *(with_pictures(step, picture(step), picture(9)) for step in range(1, 6)))
    sizes = list(map(len, thumbnails.stored_thumbnails(run).values()))
    monkeypatch.setattr(thumbnails, "MOST_IN_A_PAGE", sizes[0] + sizes[-1])
    assert [each["pictures"] for each in data_of(run)["groups"]] == [[1], [], [], [], [0]]


def test_only_a_stored_jpeg_gets_into_a_page(tmp_path):
    data = data_of(tampered(tmp_path / "run"))
    assert len(data["thumbnails"]) == 2 and data["groups"][1]["pictures"] == [0]
    assert "beside.jpg" not in json.dumps(data)


def test_a_folder_that_has_lost_its_thumbnails_has_a_page(tmp_path):
    run = run_with(tmp_path / "run", with_pictures(1, picture(0), picture(1)))
    (run / "thumbnails.jsonl").unlink()
    assert data_of(run)["groups"][0]["pictures"] == []

"""The same student, teachers and completions through TRL itself."""

import copy
import inspect

import datasets
import pytest

import covey
from tests import plain, tiny

pytestmark = pytest.mark.slow
ROWS = [row | {"teacher_id": "ab"[place % 3 == 0]} for place, row in enumerate(tiny.rows(tiny.PROMPTS[:6]))]


@pytest.mark.parametrize(("beta", "several"), [(1.0, False), (0.0, False), (0.3, False), (0.5, True)])
def test_one_update_and_its_metrics(beta, several, tmp_path):
    import trl

    student = tiny.saved(tmp_path / "student")
    teachers = {"a": tiny.teacher("gemma2"), "b": tiny.teacher("granite")}
    teachers = {key: tiny.saved(tmp_path / key, teacher) for key, teacher in teachers.items()}
    teacher = teachers if several else teachers["a"]
    settings = tiny.SGD | {"beta": beta, "temperature": 0.8, "max_steps": 1, "max_completion_length": 9}
    settings |= {"per_device_train_batch_size": 6, "shuffle_dataset": False, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
    eager = {"attn_implementation": "eager"}  # SDPA leaves out the cap on Gemma 2's attention
    settings["teacher_model_init_kwargs"] = {"a": eager} if several else eager

    def trainer(library):
        args = library.DistillationConfig(str(tmp_path / library.__name__), **settings)
        return library.DistillationTrainer(student, teacher, args, datasets.Dataset.from_list(ROWS))

    ours, theirs = trainer(covey), trainer(trl)
    before, rollouts = copy.deepcopy(ours.model), ours.sample()
    ours.update(rollouts)
    theirs._generate_single_turn = lambda *_: [row.ids for row in rollouts.completions]
    theirs.train()
    plain.assert_same_update(before, ours.model, theirs.model, 1e-4)
    logged = theirs.state.log_history[0]
    assert ("teacher/b/jsd" in logged) == several
    for name in logged.keys() - {"step_time"}:
        assert ours.state.log_history[0][name] == pytest.approx(logged[name], rel=1e-3), name


def test_the_arguments_are_in_the_same_places():
    import trl

    ours, theirs = (list(inspect.signature(each.DistillationTrainer).parameters) for each in (covey, trl))
    assert ours == [*theirs, "others"]

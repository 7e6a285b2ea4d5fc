import importlib
import subprocess
import sys

import pytest

import covey
from covey.compat.names import PATHS


@pytest.mark.parametrize("path", PATHS)
def test_each_name_can_be_imported_from_its_path(path):
    for name in PATHS[path].split():
        scope = {}
        exec(f"from covey.{path} import {name} as found", scope)
        assert name not in covey.__all__ or scope["found"] is getattr(covey, name)


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_path_may_be_the_first_import_and_can_be_reached_by_attributes():
    run(
        """from covey.trainer.utils import SIMPLE_CHAT_TEMPLATE
import covey
assert covey.trainer.grpo_trainer.GRPOTrainer is covey.GRPOTrainer
assert covey.experimental.ppo.PPOConfig is covey.PPOConfig"""
    )


def test_the_helpers_for_flags_and_rows_need_no_torch():
    run(
        """import sys; sys.modules.update(torch=None, transformers=None, datasets=None)
from covey import GRPOConfig, init_zero_verbose
from covey.scripts.utils import DatasetMixtureConfig, TrlParser
from covey.data_utils import is_conversational
TrlParser((GRPOConfig, DatasetMixtureConfig)).parse_args_and_config(["--do_train"])"""
    )


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("from covey import GRPOConfig, SFTTrainer", "no counterpart of trl.SFTTrainer.*importing this from trl"),
        ("from covey import SyncRefModelCallback", "sync_ref_model=True"),
        ("from covey.trainer.utils import pad", "trl.trainer.utils.pad.*pad_sequence"),
        ("from covey.models import unwrap_model_for_generation", "trainer.sample"),
        ("from covey.experimental.gold import GOLDTrainer", "trl.experimental.gold.*coming-from-trl"),
        ("from covey import GRPOTrainr", "cannot import name"),
    ],
)
def test_a_name_that_covey_lacks_says_what_to_write(statement, message):
    with pytest.raises(ImportError, match=message):
        exec(statement, {})


def test_such_a_name_is_no_attribute():
    assert not hasattr(covey, "SFTTrainer") and not hasattr(covey.trainer.utils, "pad")
    with pytest.raises(AttributeError, match="importing this from trl"):
        covey.SFTTrainer  # noqa: B018


def test_a_patch_to_one_of_trls_internals_is_refused():
    with pytest.raises(AttributeError, match="would change nothing"):
        importlib.import_module("covey.trainer.grpo_trainer").selective_log_softmax = print


def test_whether_a_package_is_installed(monkeypatch):
    from covey.import_utils import is_rich_available

    assert is_rich_available() and is_rich_available("1.0") and not is_rich_available(min_version="999")
    monkeypatch.setitem(sys.modules, "rich", None)
    assert not is_rich_available()

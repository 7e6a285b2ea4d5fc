"""The model card, and uploading."""

from pathlib import Path
from typing import Any

import yaml

from covey.errors import UsageError
from covey.models.processors import PROCESSOR_FILES
from covey.run.folder import versions

_PAPERS = {"grpo": "2402.03300", "rloo": "2402.14740", "ppo": "1909.08593", "distillation": "2306.13649"}
_SHOWN = ("learning_rate", "num_generations", "max_completion_length", "temperature", "beta", "loss_type", "seed")
# Only the model is uploaded: the logs hold prompts, and the folder may hold anything.
_UPLOADED = [
    *("README.md", "config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors"),
    *("model*.safetensors", "model.safetensors.index.json", "tokenizer*", "special_tokens_map.json", "vocab.*"),
    *("merges.txt", "added_tokens.json", "chat_template.jinja", "spiece.model", *PROCESSOR_FILES),
]


def model_card(
    name: str,
    algorithm: str,
    base: str,
    dataset: str | None,
    tags: list[str],
    adapter: bool,
    config: dict[str, Any],
    state: Any,
    teachers: list[str],
) -> str:
    on_the_hub = bool(base) and not Path(base).exists()
    header = {"library_name": "peft" if adapter else "transformers", "tags": sorted({"covey", algorithm, *tags})}
    header |= {"base_model": base} if on_the_hub else {}
    header |= {"datasets": [dataset]} if dataset and not Path(dataset).exists() else {}
    figures = {name: config[name] for name in _SHOWN if name in config} | {"steps": state.global_step}
    if teachers:
        names = (teacher if teacher and not Path(teacher).exists() else "a local model" for teacher in teachers)
        figures |= {"reward_coef": config["reward_coef"], "teacher": ", ".join(names)}
    for metric in ("reward", "eval_reward", *(("divergence", "eval_divergence") if teachers else ())):
        if values := [line[metric] for line in state.log_history if line.get(metric) is not None]:
            figures[f"{metric}, first and last logged"] = f"{values[0]:.4g}, {values[-1]:.4g}"
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n\n# {name}\n",
        f"{base if on_the_hub else 'A model'}, trained by Covey with "
        f"[{algorithm.upper()}](https://arxiv.org/abs/{_PAPERS[algorithm]}).\n",
        "| Training | |\n|---|---|",
        *(f"| {key} | {value} |" for key, value in figures.items()),
        "\nVersions: " + ", ".join(f"{package} {version}" for package, version in versions().items()) + ".\n",
    ]
    return "\n".join(lines)


def create(repository: str, token: str | None, private: bool | None) -> None:
    """Unless it exists."""
    from huggingface_hub import HfApi

    try:
        HfApi(token=token).create_repo(repository, private=private, exist_ok=True)
    except Exception as error:  # the Hub's client raises those of its HTTP library too
        raise UsageError(
            f"push_to_hub is set, but the repository {repository} could not be created: {error} Check hub_model_id, "
            "and that hub_token or `hf auth login` gives a token that can write."
        ) from error


def upload(
    folder: Path,
    repository: str,
    message: str,
    whole_as: str | None,
    token: str | None,
    private: bool | None,
    revision: str | None,
) -> str:
    """The folder's model; or, with `whole_as`, all of it, into a folder of that name."""
    from huggingface_hub import HfApi

    api = HfApi(token=token)
    name = api.create_repo(repository, private=private, exist_ok=True).repo_id
    which: dict[str, Any] = {"allow_patterns": _UPLOADED, "ignore_patterns": ["*/*"]}
    if whole_as:
        which = {"path_in_repo": whole_as}
    return str(api.upload_folder(repo_id=name, folder_path=folder, commit_message=message, revision=revision, **which))

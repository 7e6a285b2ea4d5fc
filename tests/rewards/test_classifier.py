import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, BertConfig, GPT2Config

from covey.errors import UsageError
from covey.rewards import classifier
from tests.data.tiny import tokenizer

SHAPE = {
    "vocab_size": 40,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 8,
    "initializer_range": 0.5,
    "id2label": {0: "POSITIVE", 1: "NEGATIVE"},
}


def save(folder, config, kind=AutoModelForSequenceClassification):
    """Returns the saved model's logits for one text, computed with no padding."""
    torch.manual_seed(0)
    model, words = kind.from_config(config).eval(), tokenizer("$A")
    words.pad_token = None if config.pad_token_id is None else "</s>"
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return lambda text: model(torch.tensor([words(text)["input_ids"]])).logits[0].detach()


@pytest.mark.parametrize(
    "config",
    [
        BertConfig(**SHAPE, intermediate_size=8, pad_token_id=2),
        GPT2Config(**SHAPE),
        GPT2Config(**SHAPE, pad_token_id=2),
    ],
    ids=["encoder", "decoder-without-pad", "decoder-with-pad"],
)
def test_the_score_is_the_named_labels_probability_in_any_batch(tmp_path, config):
    logits = save(tmp_path, config)
    reward = classifier(tmp_path, "negative", batch_size=3, device="cpu")
    expected = [logits(text).softmax(0)[1].item() for text in ("a", "b c d", "e f g h i j", "</s>")]
    assert reward(completions=["a", "b c d", "a b c d e f g h i j", ""]) == pytest.approx(expected, abs=1e-5)
    assert reward.__name__ == "classifier_negative"


def test_the_prompt_can_be_included_and_independent_labels_use_a_sigmoid(tmp_path):
    logits = save(tmp_path, GPT2Config(**SHAPE, problem_type="multi_label_classification"))
    with_picture = [{"type": "image", "image": object()}, {"type": "text", "text": "a"}]
    chats = [[{"role": "user", "content": content}] for content in ("a", with_picture)]
    answer = [{"role": "assistant", "content": "b"}]
    reward = classifier(tmp_path, "POSITIVE", with_prompt=True, device="cpu")
    scores = reward(prompts=["a", *chats], completions=[" b", answer, answer])
    assert scores == pytest.approx([logits("a b").sigmoid()[0].item()] * 3, abs=1e-5)


def test_an_unknown_label_or_an_untrained_head_is_refused(tmp_path):
    save(tmp_path / "trained", GPT2Config(**SHAPE))
    with pytest.raises(UsageError, match=r"\['POSITIVE', 'NEGATIVE'\]"):
        classifier(tmp_path / "trained", "happy")
    save(tmp_path / "base", GPT2Config(**SHAPE), AutoModel)
    with pytest.raises(UsageError, match="no trained weights"):
        classifier(tmp_path / "base", "POSITIVE")

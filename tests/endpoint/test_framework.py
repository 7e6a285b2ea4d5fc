"""An agent that is written for OpenAI's Agents SDK trains as it is."""

import pytest

from tests.endpoint.playing import CALLS, agent_trainer, async_client, calling, scripted

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_calls_a_tool_and_answers(streams, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_trace_processors([])
    agents.set_tracing_disabled(True)
    amounts, seen = [], []

    @agents.function_tool
    def add(amount: int) -> str:
        """Adds."""
        amounts.append(amount)
        return "sum"

    async def solve(endpoint, prompt):
        async with async_client(endpoint) as api:
            model = agents.OpenAIChatCompletionsModel(endpoint.model, api)
            agent = agents.Agent("adder", instructions="be", model=model, tools=[add])
            if streams:
                result = agents.Runner.run_streamed(agent, prompt)
                async for _ in result.stream_events():
                    pass
            else:
                result = await agents.Runner.run(agent, prompt)
        return float(result.final_output == "ok")

    def look(completions, raw_completions):
        seen.extend(zip(completions, raw_completions, strict=True))
        return [0.0] * len(completions)

    words = calling()["processing_class"]  # whose model answers in words where a turn begins with "="
    words.chat_template = words.chat_template.replace(
        "%}<assistant>{% endif", "%}<assistant>{{ '=' if messages[-1].role == 'tool' }}{% endif"
    )
    given = scripted({"<assistant>": CALLS[0], "=": "o", "o": "k"}, words)
    trainer = agent_trainer(solve, **given, reward_funcs=look)
    trainer.train()
    assert amounts == [2] * 8 and trainer.state.log_history[0]["reward"] == 1
    assert len(seen) == 8
    for turns, text in seen:
        assert [(turn["role"], turn["content"]) for turn in turns] == [
            ("assistant", ""),
            ("tool", "sum"),
            ("assistant", "ok"),
        ]
        assert text == f"{CALLS[0]}<eos><user>tool add:sum<eos><assistant>=ok<eos>"

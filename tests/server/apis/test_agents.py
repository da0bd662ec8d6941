"""Agent libraries run a tool loop unchanged, against a template that has no place for tools."""

import asyncio

import pytest

from playhead.frontend.frontend import Frontend
from tests.support.apis import script

pytestmark = pytest.mark.slow  # They take seconds to import.

CALL = '<tool_call>[{"name": "get_weather", "arguments": {"city": "Oslo"}}]</tool_call>'
each_way = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def get_weather(server, monkeypatch):
    """A tool that the model calls, and then answers. Its result must have reached the model."""
    prompts, submit = [], Frontend.submit

    async def noting(*arguments, **options):
        stream = await submit(*arguments, **options)
        prompts.append(stream.job.served_model.tokenizer.pipeline.decode(stream.job.prompts[0]))
        return stream

    def get_weather(city: str) -> str:
        """Gives a city's weather."""
        script(monkeypatch, "Take a coat.")
        return f"Rain in {city}."

    monkeypatch.setattr(Frontend, "submit", noting)
    script(monkeypatch, CALL)
    yield get_weather
    first, second = prompts
    assert all(each in first for each in ("Be brief.", "Gives a city's weather.", "Oslo?"))
    assert all(each in second for each in (CALL, "Rain in Oslo."))


@each_way
@pytest.mark.parametrize("chains", [False, True], ids=["resent", "stored"])
def test_openai_agents(server, get_weather, monkeypatch, streams, chains):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents
    import openai

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=server.key) as client:
            agent = agents.Agent(
                "forecaster",
                instructions="Be brief.",
                model=agents.OpenAIResponsesModel("tiny", client),
                tools=[agents.function_tool(get_weather)],
            )
            if not streams:
                return await agents.Runner.run(agent, "Oslo?", auto_previous_response_id=chains)
            result = agents.Runner.run_streamed(agent, "Oslo?", auto_previous_response_id=chains)
            assert [event async for event in result.stream_events()]
            return result

    agents.set_tracing_disabled(True)
    assert asyncio.run(run()).final_output == "Take a coat."


@each_way
def test_anthropics_tool_runner(server, get_weather, streams):
    import anthropic

    runner = anthropic.Anthropic(base_url=server.url, api_key=server.key).beta.messages.tool_runner(
        model="tiny",
        max_tokens=4096,
        system="Be brief.",
        messages=[{"role": "user", "content": "Oslo?"}],
        tools=[anthropic.beta_tool(get_weather)],
        stream=streams,
    )
    assert runner.until_done().content[0].text == "Take a coat."


@each_way
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_pydantic_ai(server, get_weather, streams, api):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    async def run():
        if api == "responses":
            provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key=server.key)
            model = OpenAIResponsesModel("tiny", provider=provider)
        else:
            provider = AnthropicProvider(base_url=server.url, api_key=server.key)
            model = AnthropicModel("tiny", provider=provider)
        async with Agent(model, instructions="Be brief.", tools=[get_weather]) as agent:
            if not streams:
                return (await agent.run("Oslo?")).output
            async with agent.run_stream("Oslo?") as result:
                return await result.get_output()

    assert asyncio.run(run()) == "Take a coat."

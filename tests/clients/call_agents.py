"""Has each agent library finish a streamed tool loop, given only a server's address. Prints what they saw, as JSON."""

import loopback  # noqa: F401

# isort: split
import asyncio
import json
import os
import sys

import agents
import anthropic
import openai
import pydantic_ai

QUESTION = "What is the weather in Oslo?"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
asked = []


def weather(city: str) -> str:
    """Tells the weather.

    Args:
        city: Where.
    """
    asked.append(city)
    return "sunny"


async def with_openai():
    history, text = [{"role": "user", "content": QUESTION}], ""
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    while not text:
        with openai.OpenAI().responses.stream(model="m", input=history, tools=tools) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            output = stream.get_final_response().output
        history += output
        for call in (item for item in output if item.type == "function_call"):
            result = weather(**json.loads(call.arguments))
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return text


async def with_anthropic():
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="m",
        max_tokens=32_000,
        thinking={"type": "adaptive"},
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(weather)],
        stream=True,
    )
    return "".join(text for stream in runner for text in stream.text_stream)


async def with_agents_sdk():
    agent = agents.Agent(name="forecaster", instructions="Be brief.", tools=[agents.function_tool(weather)])
    run = agents.Runner.run_streamed(
        agent, QUESTION, run_config=agents.RunConfig(model_provider=agents.OpenAIProvider())
    )
    events = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == run.final_output
    return text


async def with_pydantic_ai(model):
    async with pydantic_ai.Agent(model, tools=[weather]).run_stream(QUESTION) as run:
        return "".join([text async for text in run.stream_text(delta=True)])


async def main():
    seen = []
    for url in sys.argv[1:]:
        os.environ.update(OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url)
        loops = {
            "openai": with_openai(),
            "anthropic": with_anthropic(),
            "agents": with_agents_sdk(),
            "pydantic-ai on Responses": with_pydantic_ai("openai:m"),
            "pydantic-ai on Messages": with_pydantic_ai("anthropic:m"),
        }
        for name, loop in loops.items():
            seen.append({"client": name, "url": url, "text": await loop, "asked": asked.copy()})
            asked.clear()
    print(json.dumps(seen))


asyncio.run(main())

"""Whether real models finish a task of two tool calls in the openai package's loop, streamed and not, with no flag."""

import argparse
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import openai
from servers import TAILRACE, WORK, serving

MODELS = ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
MAX_TURNS = 6
MAX_TOKENS = 1200


class Tool(NamedTuple):
    description: str
    parameter: str
    kind: str
    run: Callable[[Any], Any]


class Task(NamedTuple):
    question: str
    tools: dict[str, Tool]
    # The calls that the task needs, each as its tool and its one argument.
    calls: list[tuple[str, Any]]
    # What only the tools could have told the model. Its answer must have each.
    facts: list[str]


TEMPERATURES = {"Oslo": -7, "Lima": 23}
TASKS = {
    "side by side": Task(
        "What is the temperature now in Oslo, and in Lima?",
        {
            "get_temperature": Tool(
                "Get the current temperature in a city.",
                "city",
                "string",
                lambda city: {"city": city, "celsius": TEMPERATURES.get(city)},
            )
        },
        [("get_temperature", "Oslo"), ("get_temperature", "Lima")],
        ["7", "23"],
    ),
    "one after the other": Task(
        "Find the id of the customer named Ada, and then tell me the balance of that customer.",
        {
            "find_customer": Tool(
                "Find a customer's id by their name.",
                "name",
                "string",
                lambda name: {"customer_id": 4817 if name == "Ada" else None},
            ),
            "get_balance": Tool(
                "Get the balance of a customer's account, in dollars.",
                "customer_id",
                "integer",
                lambda id: {"balance": 362} if id == 4817 else {"error": "no such customer"},
            ),
        },
        [("find_customer", "Ada"), ("get_balance", 4817)],
        ["362"],
    ),
}


def declaration(name: str, tool: Tool) -> dict[str, Any]:
    schema = {"type": "object", "properties": {tool.parameter: {"type": tool.kind}}, "required": [tool.parameter]}
    return {"type": "function", "function": {"name": name, "description": tool.description, "parameters": schema}}


def next_message(client: openai.OpenAI, is_streamed: bool, **request: Any) -> Any:
    if not is_streamed:
        return client.chat.completions.create(**request).choices[0].message
    with client.chat.completions.stream(**request) as stream:
        return stream.get_final_completion().choices[0].message


def attempt(client: openai.OpenAI, task: Task, is_streamed: bool) -> tuple[bool, list[Any]]:
    """Runs the loop. Returns whether the model made the task's calls and answered from their results, and the chat."""
    messages: list[Any] = [{"role": "user", "content": task.question}]
    tools = [declaration(name, tool) for name, tool in task.tools.items()]
    request = {"model": "any", "messages": messages, "tools": tools, "temperature": 0, "max_tokens": MAX_TOKENS}
    made = []
    for _ in range(MAX_TURNS):
        try:
            message = next_message(client, is_streamed, **request)
        except openai.LengthFinishReasonError:
            break
        messages.append(message.to_dict())
        if not message.tool_calls:
            has_facts = all(fact in (message.content or "") for fact in task.facts)
            return has_facts and all(call in made for call in task.calls), messages
        for call in message.tool_calls:
            try:
                tool = task.tools[call.function.name]
                argument = json.loads(call.function.arguments)[tool.parameter]
                result = tool.run(argument)
                made.append((call.function.name, argument))
            except (KeyError, TypeError, ValueError) as error:
                result = {"error": repr(error)}
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    return False, messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--show", action="store_true", help="print each chat")
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    print("| Model | Two calls | Whole | Streamed |\n|---|---|---|---|")
    for model in arguments.models:
        with serving([TAILRACE, "serve", model]) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=3600)
            for name, task in TASKS.items():
                attempts = [attempt(client, task, is_streamed) for is_streamed in (False, True)]
                cells = ["finished" if is_finished else "failed" for is_finished, _ in attempts]
                print(f"| {model} | {name} | {' | '.join(cells)} |", flush=True)
                if arguments.show:
                    print(*attempts[0][1], sep="\n", flush=True)


if __name__ == "__main__":
    main()

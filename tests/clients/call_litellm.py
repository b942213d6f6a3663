"""Prints, as JSON, what LiteLLM makes of the endpoint at a URL in each way that it can call it."""

import loopback  # noqa: F401

# isort: split
import asyncio
import json
import sys

import litellm

url, question = sys.argv[1:]


def arguments(provider, stream):
    return {
        "model": f"{provider}/any",
        "messages": [{"role": "user", "content": question}],
        "max_tokens": 12,
        "top_k": 1,
        "return_full_text": False,
        "stream": stream,
        "sagemaker_base_url": f"{url}/endpoints/any/invocations{'-response-stream' * stream}",
    }


def joined(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


async def texts(provider):
    whole, streamed = arguments(provider, False), arguments(provider, True)
    return [
        litellm.completion(**whole).choices[0].message.content,
        joined(litellm.completion(**streamed)),
        (await litellm.acompletion(**whole)).choices[0].message.content,
        joined([chunk async for chunk in await litellm.acompletion(**streamed)]),
    ]


async def main():
    print(json.dumps({provider: await texts(provider) for provider in ("sagemaker", "sagemaker_chat")}))


asyncio.run(main())

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast, overload

from . import _native
from ._errors import RequestError
from ._feed import async_items, items
from ._stream import Stream
from ._types import Answer, Chat, Controls, Options, Prompt, given, read_record

if TYPE_CHECKING:
    from typing_extensions import Unpack

# As `tailrace serve` has it.
MAX_BODY = 6 << 20


class Guards(NamedTuple):
    """For the HTTP routes."""

    max_body: int = MAX_BODY
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()


def _body(prompt: Prompt, controls: Controls) -> str:
    body = given(controls, Controls, "control")
    if isinstance(prompt, str):
        # For a prompt it is a count of further candidates.
        body |= {"prompt": prompt, "logprobs": 0 if body.get("logprobs") else None}
    else:
        body["messages"] = prompt
    try:
        return json.dumps(body, allow_nan=False)
    except ValueError as error:
        raise RequestError(str(error)) from None


def _is_one(prompt: Prompt | Sequence[Prompt]) -> bool:
    if isinstance(prompt, bytes | Mapping):
        raise TypeError("a prompt is a string, or a list of messages")
    if isinstance(prompt, Iterator):
        raise TypeError("give a list of prompts, not an iterator")
    return isinstance(prompt, str) or isinstance(next(iter(prompt), None), Mapping)


class Model:
    """What `open` returns. Requests from any thread or task share one batch."""

    #: As it was opened.
    id: str
    #: The most tokens in a prompt and its answer together, if that is known.
    context: int | None
    #: What it runs on, for people to read.
    device: str

    def __init__(self, native: _native.Model, description: bytes) -> None:
        self._native = native
        vars(self).update(json.loads(description))

    def _start(self, prompt: Prompt | Sequence[Prompt], controls: Controls) -> _native.Feed:
        prompts = cast(Sequence[Prompt], [prompt] if _is_one(prompt) else prompt)
        return self._native.generate([_body(each, controls) for each in prompts])

    @overload
    def generate(self, prompt: str, **controls: Unpack[Controls]) -> Answer: ...
    @overload
    def generate(self, prompt: Chat, **controls: Unpack[Controls]) -> Answer: ...
    @overload
    def generate(self, prompt: list[str] | Sequence[Chat], **controls: Unpack[Controls]) -> list[Answer]: ...
    def generate(self, prompt: Prompt | Sequence[Prompt], **controls: Unpack[Controls]) -> Any:
        """Continues a text, answers a chat, or does so for each of a list. It is greedy without a `temperature`."""
        answers = [read_record(record) for record in items(self._start(prompt, controls))]
        return answers[0] if _is_one(prompt) else answers

    @overload
    async def agenerate(self, prompt: str, **controls: Unpack[Controls]) -> Answer: ...
    @overload
    async def agenerate(self, prompt: Chat, **controls: Unpack[Controls]) -> Answer: ...
    @overload
    async def agenerate(self, prompt: list[str] | Sequence[Chat], **controls: Unpack[Controls]) -> list[Answer]: ...
    async def agenerate(self, prompt: Prompt | Sequence[Prompt], **controls: Unpack[Controls]) -> Any:
        """As `generate`. Cancelling the task stops the work."""
        answers = [read_record(record) async for record in async_items(self._start(prompt, controls))]
        return answers[0] if _is_one(prompt) else answers

    def stream(self, prompt: Prompt, **controls: Unpack[Controls]) -> Stream:
        """As `generate` for one prompt, piece by piece. The work starts at once."""
        if not _is_one(prompt):
            raise TypeError("a stream is of one prompt: a string, or a list of messages")
        feed = self._native.stream(_body(prompt, controls))
        return Stream(items(feed), async_items(feed), feed.close)

    @property
    def open_requests(self) -> int:
        """Those that run or wait. It raises if the model can serve none."""
        return sum(self._native.load())

    def close(self) -> None:
        """Frees the memory, once the open requests have ended."""
        self._native.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tailrace.Model {self.id} on {self.device}>"


def flags(options: Mapping[str, Any]) -> list[str]:
    known = given(options, Options, "option")
    switches = ["--no-stream"] if known.pop("no_stream", False) else []
    # YAML reads `speculate: off` as False.
    words = {name: ("off", "on")[it] if isinstance(it, bool) else it for name, it in known.items()}
    return switches + [f"--{name.replace('_', '-')}={value}" for name, value in words.items()]


def load(target: str | os.PathLike[str], options: Mapping[str, Any], name: str | None, guards: Guards) -> Model:
    native = _native.Model()
    [description] = items(native.open(os.fspath(target), name, flags(options), guards))
    return Model(native, description)


def open(target: str | os.PathLike[str], **options: Unpack[Options]) -> Model:
    """Loads a hub id, a folder, a file or `s3://bucket/prefix`, or connects to `http(s)://...` or `sagemaker://name`."""
    return load(target, options, None, Guards())


async def aopen(target: str | os.PathLike[str], **options: Unpack[Options]) -> Model:
    """As `open`."""
    native = _native.Model()
    [description] = [it async for it in async_items(native.open(os.fspath(target), None, flags(options), Guards()))]
    return Model(native, description)

"""The decoder against botocore's parser, and the time that the gateway adds to a token."""

import argparse
import asyncio
import json
import os
import re
import statistics
import struct
import subprocess
import time
import zlib

from botocore.eventstream import EventStreamBuffer
from servers import ROOT, TAILRACE, WORK, serving

EVENTS, READ_BYTES = 20_000, 1024
STREAMS, TOKENS, GAP = 256, 200, 0.05
HEADERS = b"\x0b:event-type\x07\0\x0bPayloadPart\x0d:content-type\x07\0\x18application/octet-stream"
HEADERS += b"\x0d:message-type\x07\0\x05event"
CHUNK = '{"id":"chatcmpl-8f2c","object":"chat.completion.chunk","created":1700000000,"model":"m","choices":[%s]}'
RECORDS = {
    "OpenAI": CHUNK % '{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null}',
    "TGI": '{"index":7,"token":{"id":559,"text":" word","logprob":-0.5312,"special":false},'
    '"generated_text":null,"details":null}',
}
ENDS = {"OpenAI": CHUNK % '{"delta":{},"finish_reason":"stop"}', "TGI": '{"generated_text":""}'}


def frame(record: str) -> bytes:
    payload = f"data: {record}\n\n".encode()
    prelude = struct.pack(">II", 16 + len(HEADERS) + len(payload), len(HEADERS))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + HEADERS + payload
    return message + struct.pack(">I", zlib.crc32(message))


def our_seconds(body: bytes, part_bytes: int, text_bytes: int) -> float:
    capture = WORK / "capture"
    capture.write_bytes(body)
    command = ["cargo", "bench", "--quiet", "--locked", "--package", "tailrace-wire", "--bench", "decode", "--"]
    seconds, decoded = subprocess.check_output([*command, capture, str(part_bytes)], cwd=ROOT).split()
    if int(decoded) != text_bytes:
        raise SystemExit("the decoder lost text")
    return float(seconds)


def botocore_seconds(body: bytes) -> float:
    began, frames = time.perf_counter(), EventStreamBuffer()
    for at in range(0, len(body), READ_BYTES):
        frames.add_data(body[at : at + READ_BYTES])
        for message in frames:
            json.loads(message.payload[6:])
    return time.perf_counter() - began


def decoder() -> None:
    print("| Records | Tailrace, events/s | botocore | Ratio |\n|---|--:|--:|--:|")
    for name, record in RECORDS.items():
        body = frame(record) * EVENTS + frame(ENDS[name])
        rounds = [(our_seconds(body, READ_BYTES, 5 * EVENTS), botocore_seconds(body)) for _ in range(5)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        print(f"| {name} | {EVENTS / ours:,.0f} | {EVENTS / theirs:,.0f} | {theirs / ours:.1f} |")
    for size in (1 << 12, 1 << 17, 1 << 22):
        seconds = our_seconds(f'data: {{"outputs": ["{"x" * size}"]}}\n\n'.encode(), 1, size)
        print(f"A record of {size >> 10} KiB, byte by byte: {seconds / size * 1e9:.1f} ns a byte")


async def endpoint(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Each token is the time at which it was sent."""
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(head.lower().split(b"content-length:")[1].split()[0]))
    writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
    for _ in range(TOKENS):
        await asyncio.sleep(GAP)
        writer.write(frame(RECORDS["OpenAI"].replace(" word", f"<{time.perf_counter_ns()}>")))
    writer.write(frame(ENDS["OpenAI"]))
    writer.close()


async def delays(port: int, index: int) -> list[float]:
    await asyncio.sleep(GAP * index / STREAMS)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = b'{"messages": [{"role": "user", "content": "Hi"}], "stream": true}'
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n")
    writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
    seen = []
    while data := await reader.read(1 << 16):
        seen += [(time.perf_counter_ns() - int(sent)) / 1e6 for sent in re.findall(rb"<(\d+)>", data)]
    writer.close()
    if len(seen) != TOKENS:
        raise SystemExit(f"a stream had {len(seen)} of {TOKENS} tokens")
    return seen


async def time_gateway() -> None:
    far = await asyncio.start_server(endpoint, "127.0.0.1", 0, backlog=STREAMS)
    far_port = far.sockets[0].getsockname()[1]
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ENDPOINT_URL=f"http://127.0.0.1:{far_port}", AWS_REGION="us-east-1")
    print(f"| {STREAMS} streams | Median, ms | 99th percentile |\n|---|--:|--:|")
    with serving([TAILRACE, "serve", "sagemaker://any"]) as server:
        for name, port in [("Direct", far_port), ("Through the gateway", int(server.url.rsplit(":", 1)[1]))]:
            streams = await asyncio.gather(*(delays(port, index) for index in range(STREAMS)))
            cuts = statistics.quantiles([delay for stream in streams for delay in stream], n=100)
            print(f"| {name} | {cuts[49]:.2f} | {cuts[98]:.2f} |")


def gateway() -> None:
    asyncio.run(time_gateway())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (decoder, gateway)}
    parser = argparse.ArgumentParser(prog="bench/run streams", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()
        print()

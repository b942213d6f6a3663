"""Streams a chat answer from a SageMaker endpoint with boto3.

usage: stream.py ENDPOINT QUESTION   (for `tailrace serve`, set AWS_ENDPOINT_URL=http://127.0.0.1:8080)
"""

import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import boto3


def lines(body: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    """A part may hold half a character or ten records, so bytes are joined before they are read."""
    pending = b""
    for event in body:
        *whole, pending = (pending + event["PayloadPart"]["Bytes"]).split(b"\n")
        yield from whole
    yield pending


def main(endpoint: str, question: str) -> None:
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0, "stream": True}
    reply = boto3.client("sagemaker-runtime").invoke_endpoint_with_response_stream(
        EndpointName=endpoint, ContentType="application/json", Body=json.dumps(request)
    )
    has_ended = False
    for line in lines(reply["Body"]):
        data = line.removeprefix(b"data:").strip()
        record = json.loads(data) if data.startswith(b"{") else {}
        if "error" in record:
            sys.exit(f"the endpoint failed: {record['error']}")
        for choice in record.get("choices", []):
            print(choice["delta"].get("content") or "", end="", flush=True)
            has_ended |= bool(choice.get("finish_reason"))
    print()
    # botocore ends quietly when a stream is cut.
    if not has_ended:
        sys.exit("the answer was cut off")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""An endpoint on loopback that gives scripted replies and records its calls. It also answers STS's AssumeRole."""

import json
import struct
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qs

ROLE = "arn:aws:iam::123456789012:role/caller"
ASSUMED = b"""<AssumeRoleResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><AssumeRoleResult><Credentials>
<AccessKeyId>ASSUMED</AccessKeyId><SecretAccessKey>secret</SecretAccessKey><SessionToken>token</SessionToken>
<Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"""
# In a stream: close the connection without ending the body.
HANG_UP = object()


def frame(headers, payload):
    payload = payload.encode() if isinstance(payload, str) else payload
    block = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode())
        for name, value in headers.items()
    )
    prelude = struct.pack(">II", 16 + len(block) + len(payload), len(block))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + block + payload
    return message + struct.pack(">I", zlib.crc32(message))


def part(payload):
    return frame({":event-type": "PayloadPart", ":message-type": "event"}, payload)


def exception(name, **fields):
    return frame({":exception-type": name, ":message-type": "exception"}, json.dumps(fields))


class Whole(NamedTuple):
    status: int
    body: Any
    error_type: str = ""


class Call(NamedTuple):
    path: str
    headers: Any
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"x-Amzn-Invoked-Production-Variant": "blue"}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_POST(self):
        far, body = self.server.far, self.rfile.read(int(self.headers["Content-Length"]))
        if parse_qs(body).get(b"RoleArn") == [ROLE.encode()]:
            self.begin(200, {"Content-Length": len(ASSUMED), "Content-Type": "text/xml"})
            return self.wfile.write(ASSUMED)
        far.calls.append(Call(self.path, self.headers, body))
        reply = far.replies.pop(0) if len(far.replies) > 1 else far.replies[0]
        if isinstance(reply, Whole):
            data = json.dumps(reply.body).encode()
            named = {"x-amzn-ErrorType": f"{reply.error_type}:http://internal/"} if reply.error_type else {}
            self.begin(reply.status, {"Content-Length": len(data)} | named)
            return self.wfile.write(data)
        self.begin(200, {"Content-Type": "application/vnd.amazon.eventstream", "Transfer-Encoding": "chunked"})
        with suppress(ConnectionError):
            for chunk in reply:
                if chunk is HANG_UP:
                    self.close_connection = True
                    return
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")
        far.ended.set()


class FakeSageMaker:
    """Each reply is a `Whole`, or an iterable of chunks. The last one is repeated."""

    def __init__(self, *replies):
        self.replies, self.calls, self.ended = list(replies), [], threading.Event()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.far = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.env = {"AWS_ENDPOINT_URL": self.url}
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

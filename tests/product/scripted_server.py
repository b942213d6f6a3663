"""An OpenAI endpoint whose times follow a script, and which keeps its own record of them."""

import base64
import html
import json
import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote


@dataclass
class Script:
    """Times are seconds from the request's arrival."""

    chunks_at: tuple = (0, 0)
    text: str = " word"
    stated_tokens: int | None = 2
    ending: str = "whole"
    status: int = 200
    whole: dict | None = None
    # Pairs of a time and a record, in place of the chunks and the ending.
    records: list | None = None
    # The text is all that the request holds outside its body, in several encodings.
    echoes: bool = False


def echo(seen):
    scheme, _, credential = seen["headers"].get("Authorization", "").partition(" ")
    login = base64.b64decode(credential).decode() if scheme == "Basic" else ""
    plain = " ".join([unquote(seen["path"]), credential, login, seen["headers"].get("X-Amz-Security-Token", "")])
    return " ".join([plain, seen["path"], quote(plain, safe="/ "), json.dumps(plain), html.escape(plain)])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def send(self, record):
        event = f"data: {record if isinstance(record, str) else json.dumps(record)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

    def do_POST(self):
        server, raw = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        seen = {"arrived": time.perf_counter(), "body": json.loads(raw), "headers": self.headers, "path": self.path}
        with server.lock:
            script = server.script(len(server.seen))
            server.seen.append(seen)
        with server.gate:
            self.answer(replace(script, text=script.text + echo(seen)) if script.echoes else script, seen)

    def answer(self, script, seen):
        began, usage = time.perf_counter(), {"prompt_tokens": 100, "completion_tokens": script.stated_tokens}
        self.send_response(script.status)
        if script.whole or script.status != 200:
            body = json.dumps(script.whole or {"error": {"message": script.text}}).encode()
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return self.wfile.write(body)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if script.records:
            for moment, record in script.records:
                time.sleep(max(0, began + moment - time.perf_counter()))
                seen.setdefault("chunks", []).append(time.perf_counter() - seen["arrived"])
                self.send(record)
            self.send("[DONE]")
            return self.wfile.write(b"0\r\n\r\n")
        self.send({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
        for moment in script.chunks_at:
            time.sleep(max(0, began + moment - time.perf_counter()))
            seen.setdefault("chunks", []).append(time.perf_counter() - seen["arrived"])
            self.send({"choices": [{"index": 0, "delta": {"content": script.text}}]})
        if script.ending == "error":
            self.send({"error": {"message": f"the engine died:{script.text}"}})
        elif script.ending == "whole":
            self.send(
                {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}
                | ({"usage": usage} if script.stated_tokens else {})
            )
        if script.ending != "cut":
            self.send("[DONE]")
        self.wfile.write(b"0\r\n\r\n")


class ScriptedServer(ThreadingHTTPServer):
    """`script` is given each request's number. With `capacity`, the others wait their turn."""

    request_queue_size = 256

    def __init__(self, script=lambda number: Script(), capacity=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.script, self.seen = f"http://127.0.0.1:{self.server_port}", script, []
        self.lock, self.gate = threading.Lock(), threading.Semaphore(capacity) if capacity else nullcontext()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        """A client that is killed hangs up."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def prompts(self):
        return [seen["body"].get("prompt") or seen["body"]["messages"][0]["content"] for seen in self.seen]

"""A user's own server. Its variables say how it starts, and each request's body how it answers."""

import json
import os
import socket
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL = Path(os.environ["SM_MODEL_DIR"])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    adapters = {}
    is_healthy = "NEVER_HEALTHY" not in os.environ

    def log_message(self, *_):
        pass

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("Content-Type", "application/json")
        self.send_header("X-Amzn-SageMaker-Custom-Attributes", "from=container")
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply(200 if self.path == "/ping" and Handler.is_healthy else 503)

    def do_DELETE(self):
        self.reply(200 if Handler.adapters.pop(self.path.removeprefix("/adapters/"), None) else 404)

    def register(self, name, src, **_):
        files = sorted(path.name for path in Path(src).iterdir())
        if "sickening" in files:
            Handler.is_healthy = False
            time.sleep(99)
        if "broken" in files:
            return self.reply(400, b"it has no weights")
        Handler.adapters[name] = files
        self.reply(200)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/adapters":
            return self.register(**json.loads(body))
        if "REFUSES" in os.environ or self.path != "/invocations":
            print("Traceback: no such handler")
            return self.reply(500, b"it went wrong")
        asked = json.loads(body)
        time.sleep(asked.get("sleep", 0))
        if asked.get("crash"):
            helper.kill()
            if asked["crash"] == "slowly":
                # The port stays open for a moment after the connection has closed, and nothing is accepted.
                self.server.get_request = lambda: time.sleep(99)
                self.connection.shutdown(socket.SHUT_RDWR)
                time.sleep(0.05)
            os._exit(1)
        Handler.is_healthy = not asked.get("fall_ill")
        if "inputs" in asked:
            self.reply(200, json.dumps([{"generated_text": os.environ.get("SAYS", "hello")}]).encode())
        elif "parts" in asked:
            self.stream(asked)
        elif "status" in asked:
            self.reply(asked["status"], b"x" * asked.get("bytes", 3))
        else:
            files = {str(it.relative_to(MODEL)): it.stat().st_size for it in MODEL.rglob("*") if it.is_file()}
            headers = {name.lower(): value for name, value in self.headers.items()}
            about = {"pid": os.getpid(), "helper": helper.pid, "env": dict(os.environ), "adapters": Handler.adapters}
            self.reply(200, json.dumps(about | {"files": files, "headers": headers}).encode())

    def stream(self, asked):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        for part in asked["parts"]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part.encode()))
            # The caller makes this file once it has seen the part.
            while "gate" in asked and not Path(asked["gate"]).exists():
                time.sleep(0.01)
        self.close_connection = True
        self.wfile.write(b"" if asked.get("break") else b"0\r\n\r\n")


print("starting up")
if "DIES_WITH" in os.environ:
    sys.exit(os.environ["DIES_WITH"])
while "WAITS_FOR" in os.environ and not Path("/" + os.environ["WAITS_FOR"]).exists():
    time.sleep(0.01)
helper = subprocess.Popen(["sleep", "1000"])
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(os.environ["SAGEMAKER_BIND_TO_PORT"])), Handler).serve_forever()

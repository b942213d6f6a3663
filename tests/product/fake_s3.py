"""One bucket on loopback. It checks each signature against botocore's own."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

REGION = "eu-north-1"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def is_signed(self):
        parts = dict(part.split("=") for part in self.headers.get("Authorization", "").replace(",", "").split()[1:])
        headers = {name: self.headers[name] for name in parts["SignedHeaders"].split(";")}
        request = AWSRequest(self.command, self.server.url + self.path, headers)
        request.context["timestamp"] = self.headers["x-amz-date"]
        signer = S3SigV4Auth(Credentials("test", "test"), "s3", REGION)
        text = signer.string_to_sign(request, signer.canonical_request(request))
        return signer.signature(text, request) == parts["Signature"]

    def do_GET(self):
        s3, key = self.server, unquote(self.path).removeprefix("/bucket/")
        if f"/{REGION}/" not in self.headers.get("Authorization", ""):
            return self.reply(301, x_amz_bucket_region=REGION)
        # S3 answers so for an absent key too, unless the caller may list the bucket.
        if not self.is_signed() or key not in s3.objects:
            return self.reply(403)
        body, etag = s3.objects[key]
        if self.command == "HEAD":
            return self.reply(200, body, ETag=etag)
        assert self.headers["If-Match"] == etag
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if status := s3.fault(key, first):
            return self.reply(status)
        s3.served.append((key, first))
        self.reply(206, body[first : last + 1])

    do_HEAD = do_GET


class FakeS3(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.served, self.fault = {}, [], lambda key, first: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """A client that has failed hangs up on its other requests."""

    def put(self, key, body):
        self.objects[key] = body, f'"{hashlib.md5(body).hexdigest()}"'

    def put_folder(self, prefix, folder):
        for path in folder.iterdir():
            self.put(f"{prefix}/{path.name}", path.read_bytes())

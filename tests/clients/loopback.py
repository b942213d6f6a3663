"""Importing this keeps a process from reaching anything but loopback. Some clients ignore AWS_ENDPOINT_URL."""

import sys


def refuse_all_but_loopback(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise RuntimeError(f"a client tried to reach {host}")


sys.addaudithook(refuse_all_but_loopback)

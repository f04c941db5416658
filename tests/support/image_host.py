"""A web server on loopback that serves one image, well and badly."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["Host"], self.path))
        route, _, rest = self.path[1:].partition("?")
        data, ok = self.server.data, b"HTTP/1.1 200 OK\r\n"
        whole = ok + b"Content-Length: %d\r\n\r\n" % len(data) + data
        if route == "held":
            self.server.release.wait(30)
        replies = {
            "chunked": ok + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(data), data),
            "moved": b"HTTP/1.1 302 Found\r\nLocation: %b\r\n\r\n" % unquote(rest or "/moved").encode(),
            "missing": b"HTTP/1.1 404 Not Found\r\n\r\nsecret",
            "short": whole[:-5],
            "huge": ok + b"Content-Length: 1000000000\r\n\r\n",
            "other": b"SSH-2.0-secret\r\n",
            "slow-head": ok + b"Name: ",
            "slow-body": ok + b"\r\n",
            "endless": ok + b"\r\n",
        }
        with contextlib.suppress(OSError):
            self.wfile.write(replies.get(route, whole))
            while route in ("slow-head", "slow-body", "endless"):
                self.wfile.write(b"x" * (2**16 if route == "endless" else 1))
                time.sleep(0 if route == "endless" else 0.02)


@contextlib.contextmanager
def image_host(data, address="127.0.0.1"):
    with ThreadingHTTPServer((address, 0), _Handler) as server:
        server.data, server.asked, server.release = data, [], threading.Event()
        server.url = f"http://{address}:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()
            thread.join()

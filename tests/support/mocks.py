"""Stand-in servers that say what a test tells them to, as no real model would."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()  # in place of a piece: say no more until the client hangs up


class BaseHandler(BaseHTTPRequestHandler):
    def read_json(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def reply(self, status, body=b""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(handler):
    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def chat_server(pieces, finish="stop", refuse=lambda body: False):
    """Every answer has a chunk for each piece: a string or a delta. Yields (url, bodies)."""
    bodies = []

    class Handler(BaseHandler):
        def do_GET(self):
            self.reply(*(200, b'{"data": [{"id": "m"}]}') if self.path == "/v1/models" else (404,))

        def do_POST(self):
            body = self.read_json()
            bodies.append(body | {"path": self.path})
            if refuse(body):
                return self.reply(400, b'{"error": {"message": "Not that."}}')
            self.reply(200)
            for piece in pieces:
                if piece is HANG:
                    return self.rfile.read()
                self.event({"delta": piece if isinstance(piece, dict) else {"content": piece}})
            usage = {"prompt_tokens": 1, "completion_tokens": len(pieces)}
            self.event({"delta": {}, "finish_reason": finish}, usage=usage)

        def event(self, choice, **fields):
            self.wfile.write(f"data: {json.dumps({'choices': [choice]} | fields)}\n\n".encode())

    with serving(Handler) as url:
        yield url, bodies

"""An httpx transport on `http.client`, for timed streams.

httpx's own parses HTTP in Python, and takes about twice the CPU time for each chunk. `bench` often
shares its cores with the server, so that time would show up in the server's figures.
"""

import http.client
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakSet

import httpx


class LightTransport(httpx.BaseTransport):
    def __init__(self) -> None:
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.Lock()

    def hang_up(self) -> None:
        with self._lock:
            for each in self._sockets:
                with suppress(OSError):  # it has closed already
                    each.shutdown(socket.SHUT_RDWR)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url, timeout = request.url, request.extensions["timeout"]["read"]
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connection = kind(url.raw_host.decode(), url.port or kind.default_port, timeout=timeout)
        try:
            content = request.read() or None
            connection.request(request.method, url.raw_path.decode(), content, request.headers)
            with self._lock:
                self._sockets.add(connection.sock)
            response = connection.getresponse()
        except BaseException:
            connection.close()
            raise
        return httpx.Response(response.status, stream=_Body(connection, response))


class _Body(httpx.SyncByteStream):
    def __init__(
        self, connection: http.client.HTTPConnection, response: http.client.HTTPResponse
    ) -> None:
        self._connection = connection
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._response.read1, b"")

    def close(self) -> None:
        self._response.close()
        self._connection.close()

"""A store in Redis or Valkey."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from redis import Redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ekiden.kv_transfer.stores import urls

PREFIX = "ekiden:"
PASSWORD_VARIABLE = "EKIDEN_REDIS_PASSWORD"
TIMEOUT_SECONDS = 10


class RedisStore:
    def __init__(self, url: str) -> None:
        settings = urls.redis(url)
        # Every entry expires: a server with default settings would otherwise grow without end.
        self._ttl = settings.ttl_seconds
        # Before version 6, the library takes any host's certificate unless told otherwise.
        secure = {"ssl": True, "ssl_check_hostname": True}
        tls: dict[str, Any] = {} if settings.tls is None else {**secure, **settings.tls}
        self._redis: Any = Redis(
            settings.host,
            settings.port,
            settings.db,
            username=settings.username,
            password=settings.password or os.environ.get(PASSWORD_VARIABLE) or None,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1),  # a pooled connection may be stale
            protocol=2,
            **tls,
        )

    def has(self, keys: Sequence[str]) -> list[bool]:
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            pipeline.expire(PREFIX + key, self._ttl)
        return [bool(reply) for reply in pipeline.execute()]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._redis.mget([PREFIX + key for key in keys]))

    def put(self, entries: Mapping[str, bytes]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for key, value in entries.items():
            pipeline.set(PREFIX + key, value, ex=self._ttl)
        # The library's own exception would quote the command, and so leak KV cache bytes.
        for reply in pipeline.execute(raise_on_error=False):
            if isinstance(reply, Exception):
                raise reply

    def delete(self, keys: Sequence[str]) -> None:
        self._redis.delete(*(PREFIX + key for key in keys))

    def close(self) -> None:
        self._redis.close()

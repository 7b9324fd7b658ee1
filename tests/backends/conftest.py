from tests.support.disk_cache import weights_cache  # noqa: F401

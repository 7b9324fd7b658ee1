import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from ekiden.errors import EkidenError
from ekiden.ipc.handshake import Handshake, HandshakeError
from ekiden.ipc.keys import VARIABLE, cluster_key


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setattr("platformdirs.user_config_path", lambda name: tmp_path / name)
    return tmp_path / "ekiden" / "cluster-key"


def test_workers_that_start_together_share_one_private_key(key_file):
    with ThreadPoolExecutor(8) as pool:
        keys = set(pool.map(lambda _: cluster_key(), range(8)))
    assert keys == {key_file.read_bytes().strip()}
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert list(key_file.parent.iterdir()) == [key_file]


def test_a_key_copied_through_an_editor_is_the_same_key(key_file):
    key = cluster_key()
    key_file.write_bytes(b"\xef\xbb\xbf" + key + b"\r\n")
    assert cluster_key() == key


def test_a_short_key_is_refused(monkeypatch):
    monkeypatch.setenv(VARIABLE, "secret")
    with pytest.raises(EkidenError, match=VARIABLE):
        cluster_key()


@pytest.mark.parametrize(
    "peer", [(b"other", b"link", True), (b"key", b"blocks", True), (b"key", b"link", False)]
)
def test_a_proof_is_good_for_one_key_purpose_and_direction(peer):
    listener, dialler = Handshake(b"key", b"link", dialled=False), Handshake(*peer)
    listener.prove(dialler.greeting)
    with pytest.raises(HandshakeError):
        listener.check(dialler.prove(listener.greeting))

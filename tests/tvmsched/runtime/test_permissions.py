import os
import stat

import pytest

import tvmsched as ts
from tests.nets import Net
from tvmsched.runtime.formats import archive


def _mode(status):
    return stat.S_IMODE(status.st_mode)


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o755])
def test_a_file_keeps_its_permissions_from_its_first_byte(tmp_path, monkeypatch, mode, is_named):
    if is_named:
        monkeypatch.delattr(os, "O_TMPFILE")
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    with archive.replacing(link) as stream:
        assert _mode(os.fstat(stream.fileno())) == mode
        stream.write(b"new")
    assert (path.read_bytes(), _mode(path.stat())) == (b"new", mode)


def test_a_model_is_saved_by_the_umask_and_then_as_private_as_it_was(tmp_path):
    net, path = Net(), tmp_path / "m.tvms"
    model = ts.compile(net.model(net.Relu(net.input(net.random(2)))))
    model.save(path)
    assert _mode(path.stat()) == 0o644
    path.chmod(0o600)
    model.save(path)
    assert _mode(path.stat()) == 0o600

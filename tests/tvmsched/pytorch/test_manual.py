import pytest

from tests import manual, surface

pytest.importorskip("torch")


def test_the_tutorial(monkeypatch, capsys):
    assert manual.tutorial("with_pytorch", monkeypatch, capsys).count("PyTorch: nothing") == 2


@pytest.mark.requires_device("opencl")
def test_the_code_in_the_manual(tmp_path, monkeypatch):
    manual.run_page(manual.ROOT / "docs" / "pytorch.md", tmp_path, monkeypatch)


def test_no_public_name_or_signature_has_changed():
    assert surface.of_module("tvmsched.pytorch") == surface.recorded(of_pytorch=True)

import re

import pytest

from tests.manual import PAGES, blocks, run_page
from tests.tvmsched.test_server import serving

pytestmark = pytest.mark.filterwarnings("ignore::tvmsched.FallbackWarning")
# PyTorch's page is run with its other tests, and the README by ci/readme.py, on a real install.
_WITH_CODE = [
    x
    for x in PAGES
    if (blocks(x, "python") or "\ntvmsched " in "\n".join(["", *blocks(x, "sh")]))
    and x.stem not in ("README", "pytorch", "remote")
]


@pytest.mark.requires_device("opencl")
@pytest.mark.parametrize("page", _WITH_CODE, ids=lambda page: page.stem)
def test_the_code_runs(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


def test_the_code_for_remote_devices_runs(tmp_path, monkeypatch):
    (page,) = (x for x in PAGES if x.stem == "remote")
    with serving() as (_, device):
        run_page(page, tmp_path, monkeypatch, [(r"rpc://127.0.0.1:9090/cpu:0", device)])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles]

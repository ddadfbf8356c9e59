"""Released programs must keep working: `surface.txt` may gain lines, but none may go or change."""

import re

import tvm.te

from tests import surface
from tests.manual import PAGES


def test_no_public_name_or_signature_has_changed():
    assert surface.lines() == surface.recorded(of_pytorch=False)


def test_the_manual_has_every_public_name():
    words = set(re.findall(r"[\w-]+", " ".join(page.read_text() for page in PAGES)))
    lines = [x for x in surface.RECORD.read_text().splitlines() if not x.endswith(("-h", "--help"))]
    lines = [x for x in lines if not hasattr(tvm.te, x.removeprefix("tvmsched.te."))]  # TVM's own
    lines = [x for x in lines if not x.startswith("tvmsched.classic.")]
    names = {x: re.search(r"([\w-]+)(\([^)].*|\(\))?$", x)[1] for x in lines}
    assert [line for line, name in names.items() if name not in {*words, "__call__"}] == []

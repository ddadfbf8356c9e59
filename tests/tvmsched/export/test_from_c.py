"""Exported libraries in a C program."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tvmsched as ts
from schedules import hardware
from tests.nets import assert_close, reference, small_cnn
from tests.tvmsched.test_sessions import STATE, decoder
from tvmsched.model import export

_STRICT = "-Wall", "-Wextra", "-Werror"


def _built(folder, *flags):
    """Return a program with two models. The libraries' own C is compiled with its flags too."""
    (cc := folder / "cc").write_text(f'#!/bin/sh\nexec cc {" ".join((*_STRICT, *flags))} "$@"')
    cc.chmod(0o755)
    ts.compile(small_cnn(batch="n")[1]).export_library(folder / "cnn.so", cc=str(cc))
    ts.compile(decoder()[1], state=STATE).export_library(folder / "decoder.so", cc=str(cc))
    source = Path(__file__).with_name("two_models.c")
    linked = "./cnn.so", "./decoder.so", "-Wl,-rpath,$ORIGIN", "-pthread"
    subprocess.run([cc, "-I.", source, *linked, "-o", "program"], cwd=folder, check=True)
    return folder / "program"


def _check(program):
    (net, cnn), (text, proto) = small_cnn(batch="n"), decoder()
    images = net.random(4, 3, 32, 32)
    printed = subprocess.check_output([program], input=images.tobytes(), env={})
    logits, last = np.split(np.frombuffer(printed, np.float32), [4 * 4 * 10])
    (due,) = reference(cnn, {"image": images})
    assert_close(
        [x[:n] for n, x in enumerate(logits.reshape(4, 4, 10), 1)], [due[:n] for n in range(1, 5)]
    )
    for number, result in enumerate(last.reshape(4, 1, 16)):
        state = {name: x for name, x in text.feed.items() if name != "ids"}
        for step in range(40):
            y, *values = reference(proto, state | {"ids": np.array([[(step + number) % 20]])})
            state = dict(zip(state, values, strict=True))
        assert_close([result], [y])


@pytest.mark.thorough
def test_threads_two_models_and_a_fork_under_the_sanitisers(tmp_path):
    _check(_built(tmp_path, "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"))


@pytest.mark.thorough
def test_it_needs_only_the_c_library_and_says_what_a_cpu_lacks(tmp_path):
    program = _built(tmp_path)
    for name in ("cnn", "decoder"):
        about = subprocess.check_output(["readelf", "-d", tmp_path / f"{name}.so"], text=True)
        assert set(re.findall(r"NEEDED.*\[lib(\w+)", about)) <= {"c", "m", "pthread"}
        for compiler in (["cc", "-std=c99", "-xc"], ["c++", "-xc++"]):
            header = tmp_path / f"{name}.h"
            subprocess.run([*compiler, *_STRICT, "-pedantic", "-fsyntax-only", header], check=True)
    subprocess.run(["strip", tmp_path / "cnn.so"], check=True)
    _check(program)
    if "AVX2" not in hardware.host_cpu().isa.features:
        pytest.skip("this CPU has one instruction set")
    if not shutil.which("qemu-x86_64"):
        pytest.skip("it needs qemu-user")
    done = subprocess.run(
        ["qemu-x86_64", "-cpu", "Nehalem", program], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert re.match(r"5: .* this CPU lacks AVX2: .* TVMSCHED_CPU_ISA", done.stdout)


def test_a_library_can_ask_for_every_feature():
    known = (Path(export.__file__).with_name("c") / "cpu.c").read_text()
    features = {x for isa in hardware.INSTRUCTION_SETS.values() for x in isa.features}
    assert [x for x in features if f'"{x}"' not in known] == []

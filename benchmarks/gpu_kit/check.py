"""Check and time tvmsched on this machine's first NVIDIA GPU, against PyTorch.

The exit status is 0 only if every chosen case passed. $PYTHON names the interpreter to use.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import signal
import sys
import tarfile
import tempfile
import time
from pathlib import Path

MANIFEST, PAYLOAD = "kit.json", "payload.tar.xz"

_USUAL_SECONDS, _GRACE_SECONDS = 450, 20


def _options(known: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("check", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(known)} (default: all)")
    parser.add_argument(
        "--out",
        type=Path,
        default=os.environ.get("OUT") or "gpu-report",
        help="the folder for report.txt and report.json (default: $OUT, or else gpu-report)",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=_USUAL_SECONDS,
        help=f"the time for all cases. More than the usual {_USUAL_SECONDS} gives each more too",
    )
    parser.add_argument(
        "--backend", default="inductor", help="torch.compile's backend, or none to leave it out"
    )
    parser.add_argument(
        "--rounds", type=int, default=5, help="the turns of 40 ms that each contender is timed for"
    )
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.cases if name not in known]:
        parser.error(f"there is no case {unknown[0]!r}, but: {', '.join(known)}")
    if not 0 < options.seconds < 1e6:
        parser.error("--seconds must be above 0, and under a million")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        for earlier in ("report.txt", "report.json"):
            (options.out / earlier).unlink(missing_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {options.out}: {error.strerror}")
    return options


def _set_environment(work: Path) -> None:
    """Keep the machine's own settings from changing what is measured, and its caches untouched."""
    for name in (
        "TORCHDYNAMO_DISABLE",
        "TORCH_COMPILE_DISABLE",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    ):
        os.environ.pop(name, None)
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    # Several cases compile at once, and no pool of workers may be left running beside a timing.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    for name in ("TVMSCHED_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[name] = str(work / name.lower())


def main() -> int:
    began, kit = time.monotonic(), Path(__file__).parents[2]
    manifest = json.loads((kit / MANIFEST).read_text())
    options = _options(manifest["cases"])
    # If this process hangs too, the alarm ends it, and the report is as it was last written.
    signal.alarm(math.ceil(options.seconds) + _GRACE_SECONDS)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="gpu-kit-", ignore_cleanup_errors=True) as temporary:
        work = Path(temporary)
        with tarfile.open(kit / PAYLOAD, "r|xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(work)
        sys.path.insert(0, temporary)
        _set_environment(work)
        # These import tvmsched, which has only now been unpacked.
        from benchmarks.gpu_kit import cases, report, supervisor

        table = cases.table(manifest["small"])
        chosen = {name: table[name] for name in options.cases or manifest["cases"]}
        found = report.Report(options.out, chosen, manifest, began)
        patience = max(1, options.seconds / _USUAL_SECONDS)
        deadline = began + options.seconds
        runner = supervisor.Supervisor(chosen, found, work, deadline, patience, options.rounds)
        runner.run(options.backend)
    print(f"\n{found.summary()}\n\nThe whole report is {options.out / 'report.txt'}.")
    return 0 if found.has_passed else 1


if __name__ == "__main__":
    sys.exit(main())

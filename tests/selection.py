"""A pytest plugin that chooses the default set of tests, and keeps CI from passing by skipping."""

import re
import zlib
from collections import Counter

import pytest

CPUS = ["avx512", "avx2", "neon", "tiny-caches"]
_SEEDS = 4
# CI has no GPU and no ../shared. The others say that a test doesn't apply to this hardware.
_EXPECTED_SKIPS = re.compile(
    r"cuda:\d+ is absent|needs \.\./shared|there is a GPU|this CPU has one instruction set"
    r"|this OpenCL device has float16|opencl:0 is not PoCL|binds GPU threads"
)


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="run every test; with -m thorough, only the rest"
    )
    parser.addoption(
        "--strict-skips", action="store_true", help="fail a test that skips for a missing tool"
    )


def _is_default(item, position):
    """The default set has each case on one kind of CPU, and a share of the seeds and samples."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if sampled := item.get_closest_marker("sampled"):
        return position % sampled.args[0] == 0
    if cpu := given.get("any_cpu"):
        return CPUS[zlib.crc32(item.name.replace(cpu, "").encode()) % len(CPUS)] == cpu
    return given.get("seed", 0) % _SEEDS == 0


@pytest.hookimpl(tryfirst=True)  # before -m and -k choose
def pytest_collection_modifyitems(config, items):
    seen = Counter()
    for item in items:
        if not _is_default(item, seen[test := (item.path, item.originalname)]):
            item.add_marker("thorough")
        seen[test] += 1
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("thorough")])
        items[:] = [x for x in items if not x.get_closest_marker("thorough")]


def _strictly(report, config):
    is_checked = report.skipped and config.getoption("strict_skips")
    if is_checked and not _EXPECTED_SKIPS.search(reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"{reason} (--strict-skips)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _strictly((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _strictly((yield), collector.config)


def pytest_sessionfinish(session):
    config = session.config
    is_checked = config.getoption("strict_skips") and not hasattr(config, "workerinput")
    if is_checked and not config.pluginmanager.get_plugin("terminalreporter").stats.get("passed"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.NO_TESTS_COLLECTED

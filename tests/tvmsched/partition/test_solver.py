import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest

import tvmsched as ts
from tests.nets import python
from tvmsched.partition import Task, overlap, solve, solver
from tvmsched.partition.problem import Problem

GRAPHS = Path(__file__).parents[4] / "shared" / "placement"


def latency(tasks, placed):
    """The definition, written out."""
    total = 0
    for task in tasks:
        others = {placed[x.name] for x in tasks if task.name in x.inputs} - {placed[task.name]}
        each = (
            task.transfer
            if isinstance(task.transfer, dict)
            else dict.fromkeys(others, task.transfer)
        )
        total += task.cost[placed[task.name]] + sum(each[device] for device in others)
        total += task.send.get(placed[task.name], 0) if others else 0
    return total


def is_within(tasks, placed, capacity):
    return all(
        sum(x.size for x in tasks if placed[x.name] == device) <= most
        for device, most in capacity.items()
    )


def random_tasks(rng, count, unit=1.0):
    tasks = []
    for i in range(count):
        able = [x for x in "abc" if rng.random() < 0.85] or ["a"]
        inputs = {int(x) for x in rng.integers(max(i - 5, 0), i, rng.integers(1, 4))} if i else ()
        by_device = [dict(zip("abc", rng.random(3) * unit, strict=True)) for _ in range(2)]
        transfer, send = by_device if i % 3 == 0 else (rng.random() * 2 * unit, {})
        cost = {x: rng.random() * unit * {"a": 6, "b": 3, "c": 1}[x] for x in able}
        tasks.append(Task(i, cost, int(rng.integers(10)), tuple(inputs), transfer, send=send))
    return tasks


@pytest.mark.parametrize("seed", range(40))
def test_small_problems_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    tasks = random_tasks(rng, 7, unit=10.0 ** rng.integers(-7, 7))
    capacity = {x: int(rng.integers(20)) for x in "abc"[seed % 3 :]}
    every = (dict(enumerate(x)) for x in itertools.product(*(task.cost for task in tasks)))
    valid = [latency(tasks, x) for x in every if is_within(tasks, x, capacity)]
    tasks = [tasks[i] for i in rng.permutation(7)]
    if not valid:
        with pytest.raises(ts.DeviceError, match="doesn't fit the budget of"):
            solve(tasks, capacity)
        return
    placed = solve(tasks, capacity)
    assert is_within(tasks, placed, capacity)
    assert latency(tasks, placed) == pytest.approx(min(valid), rel=1e-6)
    assert (placed.latency, placed.gap) == pytest.approx((latency(tasks, placed), 0), abs=1e-5)


def profiled(name):
    graph = json.loads((GRAPHS / f"{name}.json").read_text())
    tasks = []
    for node in graph["nodes"]:
        cost = {"cpu": node["cpuLatency"], "fpga": node["fpgaLatency"]}
        cost = cost if node["supportedOnFpga"] else {"cpu": cost["cpu"]}
        inputs = [x["sourceId"] for x in graph["edges"] if x["destId"] == node["id"]]
        transfer = next((x["cost"] for x in graph["edges"] if x["sourceId"] == node["id"]), 0)
        tasks.append(Task(node["id"], cost, node["size"], inputs, transfer))
    row = re.search(rf"\| {name} \| \d+ \|(.*)\|", (GRAPHS / "README.md").read_text())[1]
    return tasks, list(map(float, row.split("|")))


@pytest.mark.skipif(not GRAPHS.exists(), reason="needs ../shared")
@pytest.mark.parametrize("name", [path.stem for path in sorted(GRAPHS.glob("*.json"))])
def test_profiled_graphs_reach_the_optimum(name, monkeypatch):
    tasks, optima = profiled(name)
    budgets = [{"fpga": sum(x.size for x in tasks) / parts} for parts in (1, 2, 4)]
    for capacity, optimum in zip(budgets, optima, strict=False):
        placed = solve(tasks, capacity, time_limit=120)
        assert is_within(tasks, placed, capacity)
        assert latency(tasks, placed) == pytest.approx(optimum, rel=1e-3)
    monkeypatch.setattr(solver._Program, "solve", lambda *_: (None, 0.0))
    for capacity, optimum in zip(budgets, optima, strict=False):
        placed = solve(tasks, capacity, time_limit=120)
        assert is_within(tasks, placed, capacity)
        assert placed.bound <= optimum * 1.001 <= placed.latency * 1.002 <= optimum * 1.1


@pytest.mark.parametrize("time_limit", [0, 2])
def test_a_huge_graph_gets_a_valid_answer(time_limit):
    tasks, capacity = random_tasks(np.random.default_rng(0), 10_000), {"b": 9000, "c": 9000}
    placed = solve(tasks, capacity, time_limit=time_limit)
    assert is_within(tasks, placed, capacity)
    assert all(placed[task.name] in task.cost for task in tasks)
    assert 0 < placed.bound < placed.latency
    assert placed.gap == pytest.approx(1 - placed.bound / placed.latency)


def test_a_budget_is_exact_to_the_byte():
    tasks = [Task(x, {"cpu": 9, "gpu": 1}, 2**39) for x in "ab"]
    assert list(solve(tasks, {"gpu": 2**40}).values()) == ["gpu", "gpu"]
    assert sorted(solve(tasks, {"gpu": 2**40 - 1}).values()) == ["cpu", "gpu"]
    assert solve([]) == {}


_BOTH = {"cpu": 2, "gpu": 1}


@pytest.mark.parametrize(
    ("tasks", "options", "error", "message"),
    [
        ([Task("a", {})], {}, ts.DeviceError, "no device can run 'a'"),
        ([Task("a", {"cpu": 1})], {"pin": {"a": "gpu"}}, ts.DeviceError, "'a' is pinned to gpu"),
        (
            [Task("a", _BOTH, 4), Task("b", {"gpu": 1}, 4), Task("c", _BOTH, 4)],
            {"pin": {"a": "gpu"}, "capacity": {"gpu": 7}},
            ts.DeviceError,
            r"8 doesn't fit the budget of gpu \(7\) \(pinned there: 'a'; .* go: 'b'\)",
        ),
        (
            [Task(x, _BOTH, 2) for x in "abc"],
            {"capacity": {"cpu": 3, "gpu": 3}},
            ts.DeviceError,
            r"budget of cpu \(3\) and gpu \(3\)",
        ),
        ([Task("a", _BOTH)] * 2, {}, ts.InputError, "two tasks are called 'a'"),
        ([Task("a", _BOTH, inputs=["b"])], {}, ts.InputError, "reads 'b', which is no task"),
        ([Task("a", _BOTH, inputs=["a"])], {}, ts.InputError, "depends on itself"),
        ([Task("a", {"cpu": np.nan})], {}, ts.InputError, "cost of 'a' must be a number"),
        ([Task("a", _BOTH)], {"capacity": {"gpu": -1}}, ts.InputError, "capacity of gpu"),
        ([Task("a", _BOTH)], {"pin": {"b": "cpu"}}, ts.InputError, "'b' is pinned, but is no task"),
    ],
)
def test_what_has_no_solution_says_why(tasks, options, error, message):
    with pytest.raises(error, match=message):
        solve(tasks, **options)


def _two_branches():
    both = {"a": 1.0, "b": 1.0}
    tasks = [Task("fork", both, transfer=0.1)]
    for side, i in itertools.product("xy", range(4)):
        tasks.append(Task((side, i), both, 1, [(side, i - 1) if i else "fork"], 0.1))
    return [*tasks, Task("join", both, inputs=[("x", 3), ("y", 3)])]


def test_the_second_pass_runs_branches_side_by_side():
    problem, serial = Problem(_two_branches(), {}, {}), [0] * 10
    chosen = overlap.least_makespan(problem, [0, 1], serial, np.inf)
    assert overlap.makespan(problem, [0, 1], chosen) == pytest.approx(6.2, abs=0.01)
    assert overlap.least_makespan(problem, [0, 0], serial, np.inf) == serial
    tight = Problem(_two_branches(), {"b": 2}, {})
    assert tight.used(overlap.least_makespan(tight, [0, 1], serial, np.inf)) == [6, 2]


def test_for_a_stream_it_evens_out_the_devices():
    chain = [Task(i, {"a": 1.0, "b": 2.0}, 0, [i - 1] if i else [], 0.1) for i in range(9)]
    chosen = solver.least_load(Problem(chain, {}, {}), [0, 1], [0] * 9, np.inf)
    assert sorted(chosen) == [0] * 6 + [1] * 3
    assert np.count_nonzero(np.diff(chosen)) == 1


def test_what_the_solver_prints_is_dropped():
    script = """
        import ctypes
        from scipy import optimize
        from tvmsched.partition import Task, solve

        def noisy(*args, milp=optimize.milp, **options):
            ctypes.CDLL(None).puts(b"noise")
            print("called")
            return milp(*args, **options)

        optimize.milp = noisy
        solve([Task(x, {"cpu": 2, "gpu": 1}, size=1) for x in "ab"], {"gpu": 1})
        ctypes.CDLL(None).puts(b"after")
    """
    assert sorted(python(script).split()) == ["after", "called"]

# SPDX-License-Identifier: Apache-2.0
"""Lists the bundle's steps, the most valuable first."""

import collections
import json

from steps import Phase, Step

PYTHON_TESTS = "source/tests/python_cuda"
PYTHON_BENCHMARKS = ("gpu-handoff", "gpu-state-dict", "gpu-loader")
TEST_SECONDS, BENCHMARK_SECONDS = 120, 150
# A worker of the storm can take seconds to start CUDA, and is killed soon afterwards.
STORM_SECONDS = 25
PROBE_QUESTIONS = range(1, 14)
TIMED_QUESTIONS = (13, 11, 4, 6, 3)


def python_tests(host):
    """Each test has its own process, so a hang or a fault of the GPU loses no other test."""
    files = sorted(host.root.glob(f"{PYTHON_TESTS}/test_*.py"))
    files = [str(file.relative_to(host.root)) for file in files]
    # The step's limit stands in for pytest's, because it also gets the tracebacks of children.
    pytest = [host.python, "-m", "pytest", "-p", "pytest_timeout", "--timeout=0", "-q"]
    pytest += ["-o", f"cache_dir={host.scratch}/pytest", "--capture=no", "--tb=short", "-rs"]
    listing = []
    if host.python:
        collect = host.on_driver([*pytest, "--collect-only", *files])
        listing = host.ask("python-tests", collect, TEST_SECONDS)[1].splitlines()
    for file in files:
        prefix = file.removeprefix("source/")
        tests = [f"source/{line}" for line in listing if line.startswith(f"{prefix}::")]
        # A file that yields no test is a step itself, which says why.
        for test in tests or [file]:
            name = test.removeprefix(f"{PYTHON_TESTS}/")
            yield Step(name, [*pytest, test], TEST_SECONDS, needs_torch=True)


def widest_first(tests):
    """Puts one variant of every test before the second variant of any, for a run that is short."""
    seen, ranks = collections.Counter(), {}
    for test in tests:
        function = test.name.partition("[")[0]
        # That file tests torch and the runtime, and not tensorlease.
        ranks[test.name] = (function.startswith("test_torch_runtime"), seen[function])
        seen[function] += 1
    return sorted(tests, key=lambda test: ranks[test.name])


def compiled_tests(host):
    """Returns the tests that scripts/gpu-bundle took from CTest, and the storms among them."""
    listed = json.loads((host.root / "tests.json").read_text())
    steps = [Step(limit=TEST_SECONDS, **test) for test in listed]
    storms = [step for step in steps if "stress" in step.command]
    for storm in storms:
        storm.command[storm.command.index("--seconds") + 1] = str(STORM_SECONDS)
    # The slow tests start first, so that they do not run on when the others have ended.
    steps.sort(key=lambda step: not step.name.startswith("Slow"))
    return [step for step in steps if step not in storms], storms


def python_benchmarks(host, quick):
    suite = [host.python, "source/bench/cuda/suite.py", "--table", *(["--quick"] * quick)]
    for name in PYTHON_BENCHMARKS:
        command = [*suite, "--only", name]
        yield Step(f"bench:{name}", command, BENCHMARK_SECONDS, needs_torch=True, shown=True)


def probe(questions):
    return [Step(f"probe:{n}", ["bin/gpu-probe", str(n)], 120, shown=True) for n in questions]


def phases(host, quick):
    python = widest_first(list(python_tests(host)))
    torch = [step for step in python if step.name.startswith(("test_torch", "test_loader"))]
    others = [step for step in python if step not in torch]
    compiled, storms = compiled_tests(host)
    untimed = [number for number in PROBE_QUESTIONS if number not in TIMED_QUESTIONS]
    compiled_benchmark = Step("bench:c++", ["bin/bench_cuda"], BENCHMARK_SECONDS, shown=True)
    return [
        Phase(torch, ends=0.45 if quick else 0.35),
        Phase(list(python_benchmarks(host, quick)), ends=1 if quick else 0.6, alone=True),
        Phase(compiled + others, ends=1 if quick else 0.8),
        Phase(storms, ends=0.87, alone=True),
        # The probe comes after the tests, because it leaves streams stuck on purpose.
        Phase(probe(untimed), ends=0.93),
        Phase([*probe(TIMED_QUESTIONS), compiled_benchmark], ends=1, alone=True),
    ]

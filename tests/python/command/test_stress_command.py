# SPDX-License-Identifier: Apache-2.0
"""Tests whom `tensorlease stress -- COMMAND` signals, and makes each of its verdicts fire."""

import json
import os
import re
import signal
import subprocess

import pytest
from support import WAIT_LIMIT, wait_until
from user_commands import python, state_of

PRELUDE = """
import os, signal, sys, time, tensorlease
domain = tensorlease.Domain()
catalog = domain.catalog()

def work(until=lambda: False):
    while not until():
        catalog.publish("progress", None)
        time.sleep(0.002)

def fork(body):
    if (pid := os.fork()) == 0:
        body()
        os._exit(0)
    return pid

def outlive_a_worker():
    assert os.waitpid(fork(work), 0)[1] == signal.SIGKILL
"""
AWAIT_A_STOP = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
signal.sigwait([signal.SIGCONT])
"""
NEW_NAMESPACE = """\
import ctypes
assert ctypes.CDLL(None).unshare(0x20000000) == 0
init = subprocess.Popen(["cat"], stdin=-1)
"""


def job(source):
    return python(PRELUDE + python(source)[-1])


@pytest.fixture
def stress(launch):
    def stress(*arguments, **options):
        return launch("stress", "--json", "--interval", 0.02, *arguments, **options)

    return stress


def report_of(started):
    status, output, errors = started.finish()
    assert output, errors
    report = json.loads(output)
    assert report["passed"] == (not report["failures"])
    assert status == (1 if report["failures"] else 130 * report["interrupted"])
    return report | {"errors": errors, "verdict": "".join(report["failures"])}


def test_a_restarted_trainer_passes_and_run_is_spared(stress, program):
    trainer = job("""
        catalog.publish("checkpoint", domain.zeros(1000, "uint8"))
        starts = os.path.getsize("starts")
        print("started")
        work(until=lambda: starts == 4)
    """)
    trainer = "sh", "-c", 'echo >> starts; exec "$@"', "sh", *trainer
    # The shell keeps `run` from being the first process.
    command = "sh", "-c", '"$@"; exit', "sh", program, "run", "--restarts", 3, "--", *trainer
    report = report_of(stress("--kills", 3, "--patience", WAIT_LIMIT, "--", *command))
    assert (report["verdict"], report["kills"], report["exit_status"]) == ("", 3, 0)
    assert (report["leaked_bytes"], report["kept_bytes"], report["peak_members"]) == (0, 1000, 1)
    assert "started" in report["errors"]


def test_the_seed_chooses_the_victims(stress):
    # After the first kill, there is no traffic and so no kill until every worker is a member.
    command = job("""
        os.waitpid(fork(signal.pause), 0)
        workers = sorted(fork(signal.pause) for _ in range(7))
        while not {member.pid for member in domain.stats().members} >= {*workers}:
            time.sleep(0.002)
        time.sleep(0.05)
        work(until=lambda: len(domain.stats().members) == 5)  # `stress` is a member too.
        print("workers", *workers)
    """)

    def victims(started):
        errors = report_of(started)["errors"]
        workers = re.search("workers (.*)", errors)[1].split()
        return [workers.index(pid) for pid in re.findall(r"kill [2-9]: pid (\d+)", errors)]

    runs = [stress("--seed", seed, "--kills", 5, "--", *command) for seed in (1, 1, 2)]
    first, again, other = map(victims, runs)
    assert len(first) == 4 and first == again != other


@pytest.mark.parametrize("in_namespace", [False, True])
def test_only_members_that_descend_are_signalled(stress, tmp_path, in_namespace):
    unshare = "unshare", "--user", "--map-current-user", "--pid", "--fork"
    if in_namespace and subprocess.run([*unshare, "true"]).returncode != 0:
        pytest.skip("pid namespaces are not allowed")
    bystander = "import signal; signal.signal(signal.SIGCONT, lambda *_: os._exit(9))"
    command = job(f"""
        import subprocess
        source = "import os, sys; {bystander}; print(flush=True); sys.stdin.read()"
        child = subprocess.Popen([sys.executable, "-c", source], stdin=-1, stdout=-1)
        child.stdout.readline()
        print(domain.name, file=sys.stderr, flush=True)
        input()
        for _ in range(5):
            outlive_a_worker()
        child.communicate()
        sys.exit(child.returncode)
    """)
    if in_namespace:
        # The namespace's first process would be a victim, so the workers alone are in one.
        source = command[-1].replace("for _ in range(5):", NEW_NAMESPACE + "for _ in range(5):")
        command = *unshare[:3], "--keep-caps", *command[:-1], source
    started = stress("--kills", 5, "--patience", WAIT_LIMIT, "--", *command)
    name = started.stderr.readline().decode().strip()
    source = f"""
        import os, sys, tensorlease; {bystander}
        held = tensorlease.Domain.join(sys.argv[1]).zeros(64, "uint8")
        print(flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen(python(source, name), stdin=-1, stdout=-1) as outsider:
        outsider.stdout.readline()
        started.stdin.write(b"\n")
        report = report_of(started)
        outsider.communicate(timeout=WAIT_LIMIT)
    assert (report["verdict"], report["kills"], outsider.returncode) == ("", 5, 0)


def test_a_failure_is_reported(stress):
    report = report_of(stress("--", *job("outlive_a_worker(); sys.exit(7)")))
    assert (report["verdict"], report["exit_status"]) == ("the command exited with status 7", 7)
    report = report_of(stress("--", "./absent"))
    assert (report["verdict"], report["exit_status"]) == ("the command could not be started", 127)


def test_leaks_are_reported_with_their_holders(stress):
    command = job("""
        outlive_a_worker()
        domain.queue("unread").put(domain.zeros(1000, "uint8"))
        domain.ticket(domain.zeros(200, "uint8"))
        held = domain.zeros(30, "uint8")
        print("orphan", fork(signal.pause))
    """)
    report = report_of(stress("--kills", 1, "--max-recovery", 0.05, "--", *command))
    orphan = re.search(r"orphan (\d+)", report["errors"])[1]
    assert (report["leaked_bytes"], report["exit_status"], state_of(orphan)) == (1230, 0, "Z")
    assert re.fullmatch(rf"leak: .*unread.*tickets.*pid {orphan} .*", report["verdict"])


def test_a_stall_is_reported_and_ended(stress):
    command = job("outlive_a_worker(); domain.queue('results').get()")
    report = report_of(stress("--patience", 0.5, "--", *command))
    assert (report["stalls"], report["exit_status"]) == (1, 128 + signal.SIGTERM)
    assert re.match(r"stall: .*results. has 0 unread", report["verdict"])


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        (["true"], (), "no process of the command"),
        (python("import os, tensorlease as t; t.Domain(f'own-{os.getpid()}')"), (), "of its own"),
        (job(AWAIT_A_STOP), ("--interval", 0.02), "first process"),
        (job("os.waitpid(fork(lambda: time.sleep(0.3)), 0)"), ("--interval", 9999), "--interval"),
    ],
    ids=["no member", "another domain", "no victim", "too short"],
)
def test_a_run_without_a_fault_fails(launch, command, flags, cause):
    status, output, _ = launch("stress", "--seed", 1, *flags, "--", *command).finish()
    assert status == 1 and re.search(f"FAILED: nothing was .*{cause}", output)


def test_seconds_end_a_command_that_would_not(stress):
    report = report_of(stress("--seconds", 1, "--kills", 0, "--", *job("work()")))
    assert (report["kills"], report["exit_status"]) == (0, 128 + signal.SIGTERM)
    # On a busy machine, Python may not even start in that time.
    assert report["passed"] == (report["stops"] > 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_member_is_continued_when_stress_is_ended(launch, tmp_path, number):
    command = job("""
        def leave(*_):
            open("left", "w").close()
            os._exit(0)
        signal.signal(signal.SIGINT, leave)
        signal.signal(signal.SIGTERM, leave)
        print(os.getpid(), flush=True)
        work()
    """)
    started = launch("stress", "--seed", 1, "--interval", 0.3, "--", *command)
    pid = started.read_line()
    wait_until(lambda: state_of(pid) == "T")
    os.kill(started.pid, number)
    status, output, _ = started.finish()
    assert (tmp_path / "left").exists()
    if number == signal.SIGINT:
        assert status == 130 and output.endswith("passed until interrupted\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--producers", 2, "--", "true"), "--producers does not apply"),
        (("--cuda", "--", "true"), "--cuda does not apply"),
        (("--interval", 1), "needs a command"),
        (("--",), "must follow"),
    ],
)
def test_the_flags_of_the_other_form_are_refused(launch, arguments, cause):
    status, output, errors = launch("stress", *arguments).finish()
    assert (status, output) == (2, "") and cause in errors

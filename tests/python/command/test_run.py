# SPDX-License-Identifier: Apache-2.0
"""Tests `tensorlease run` with real commands, signals and terminals."""

import fcntl
import json
import os
import select
import shlex
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from support import WAIT_LIMIT, wait_until
from user_commands import python, state_of

import tensorlease

# This program prints each signal that it gets, until SIGRTMAX.
ECHO_SIGNALS = """
import os, signal, sys
if sys.argv[1:]:
    os.setpgid(0, 0)
watched = {*signal.valid_signals()} - {signal.SIGTSTP, signal.SIGCONT}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print(os.getpid(), flush=True)
while (number := signal.sigwait(watched)) != signal.SIGRTMAX:
    print(int(number), flush=True)
sys.exit(5)
"""


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 0", 0), ("exit 42", 42), ("kill -KILL $$", -9), ("kill -INT $$", -2)],
)
def test_it_ends_as_the_command_did(launch, script, status):
    assert launch("run", "--", "sh", "-c", script).finish() == (status, "", "")


def test_a_command_that_cannot_start_is_not_retried(launch, tmp_path):
    (tmp_path / "text").touch()
    for name, status, cause in ("absent\x1b", 127, "No such file"), ("./text", 126, "Permission"):
        found, _, errors = launch("run", "--restarts", 9, "--", name).finish()
        assert (found, errors.count("\n")) == (status, 1)
        assert cause in errors and "\x1b" not in errors


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ((), 2, "needs a command"),
        (("--",), 2, "needs a command"),
        (("echo", "-n"), 2, "after --"),
        (("--restart", "1", "--", "echo"), 2, "--restart"),
        (("--restarts", "-1", "--", "echo"), 2, "whole number"),
        (("--domain", "x" * 81, "--", "echo"), 1, "cannot open domain"),
        (("--domain", "absent/socket", "--", "echo"), 1, "cannot open the folder"),
    ],
)
def test_a_wrong_command_line_starts_nothing(launch, arguments, status, cause):
    found, output, errors = launch("run", *arguments).finish()
    assert (found, output) == (status, "") and cause in errors


def test_arguments_and_input_arrive_verbatim(launch):
    words = ["--help", "--", "", "a b", "[x,y]", "++", "--restarts=3", "ls", "$HOME", "\udcff\n"]
    started = launch("run", "--", "sh", "-c", 'printf "%s|" "$@"; cat', "sh", *words)
    assert started.finish(b"input") == (0, "|".join([*words, "input"]), "")


def test_the_command_inherits_nothing_of_ours(launch, program):
    for command in ("grep", "^Sig[BI]", "/proc/self/status"), ("ls", "/proc/self/fd"):
        direct = subprocess.check_output(["nohup", *command], stdin=subprocess.PIPE, text=True)
        assert launch("run", "--", *command, prefix=["nohup"]).finish() == (0, direct, "")
    started = launch("run", "--", "sh", "-c", '"$0" ls --json "$TENSORLEASE_DOMAIN"', program)
    (domain,) = json.loads(started.finish()[1])["domains"]
    assert [member["pid"] for member in domain["members"]] == [started.pid]


def test_the_name_is_the_flag_or_the_variable(launch, domain, tmp_path):
    show = "--", "printenv", "TENSORLEASE_DOMAIN"
    named = {"TENSORLEASE_DOMAIN": domain.name}
    assert launch("run", *show, environment=named).finish()[1] == f"{domain.name}\n"
    started = launch("run", "--domain", "./s", *show, environment=named)
    assert Path(started.finish()[1].strip()) == tmp_path / "s"
    assert not (tmp_path / "s").exists()


def test_the_domain_outlives_each_failure(launch):
    source = """
        import os, tensorlease
        version = tensorlease.Domain().catalog().publish("runs", None)
        print(version, flush=True)
        if version < 3:
            os.kill(os.getpid(), 9)
    """
    status, output, errors = launch("run", "--restarts", 5, "--", *python(source)).finish()
    assert (status, output.split()) == (0, ["1", "2", "3"])
    assert "signal 9 (Killed); restart 2 of 5" in errors


def test_children_and_drop_ins_use_the_domain(launch, domain, tmp_path):
    source = """
        import multiprocessing, tensorlease, tensorlease.multiprocessing as mp

        def report():
            print(tensorlease.Domain().name, flush=True)

        if __name__ == "__main__":
            for method in "spawn", "forkserver", "fork":
                child = multiprocessing.get_context(method).Process(target=report)
                child.start()
                child.join()
            queue = mp.Queue()
            queue.put(1)
            print(sum(queue.sent for queue in tensorlease.Domain().stats().queues))
    """
    # The drop-in would spend seconds on importing torch.
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    (tmp_path / "job.py").write_text(python(source)[-1])
    started = launch("run", "--domain", domain.name, "--", sys.executable, "job.py")
    assert started.finish() == (0, f"{domain.name}\n" * 3 + "1\n", "")


def test_restarts_run_out_and_do_not_spin(launch):
    started = launch("run", "--restarts", 2, "--", "sh", "-c", "date +%s.%N; exit 3")
    status, output, errors = started.finish()
    first, second, third = map(float, output.split())
    assert status == 3 and "no restart is left" in errors
    assert second - first >= 0.1 and third - second >= 0.2


@pytest.mark.parametrize("has_own_group", [False, True])
def test_each_signal_arrives_once_and_ends_the_restarts(launch, has_own_group):
    started = launch("run", "--restarts", 9, "--", *python(ECHO_SIGNALS, *["own"] * has_own_group))
    started.read_line()
    for number in signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        for send, sent in (os.killpg, number), (os.kill, signal.SIGUSR2):
            send(started.pid, sent)
            assert started.read_line() == str(int(sent))
    started.send_signal(signal.SIGRTMAX)
    assert started.finish() == (5, "", "")


def test_an_ignored_hangup_does_not_end_the_restarts(launch):
    started = launch("run", "--restarts", 1, "--", *python(ECHO_SIGNALS), prefix=["nohup"])
    started.read_line()
    started.send_signal(signal.SIGHUP)
    assert started.read_line() == "1"
    started.send_signal(signal.SIGRTMAX)
    assert int(started.read_line()) > 1


def test_a_signal_between_two_runs_ends_it(launch):
    started = launch("run", "--restarts", 1000, "--", "sh", "-c", "echo; exit 1")
    started.read_line()
    started.terminate()
    status, output, _ = started.finish()
    assert status in (-signal.SIGTERM, 1) and len(output) < 5


def test_a_terminal_keeps_its_input_and_job_control(program, tmp_path):
    (tmp_path / "job.py").write_text(f"print('got', input().upper())\n{ECHO_SIGNALS}")
    master, terminal = os.openpty()
    shown = bytearray()

    def type_and_await(keys, answer):
        os.write(master, keys.encode())
        while answer.encode() not in shown:
            assert select.select([master], [], [], WAIT_LIMIT)[0], shown
            shown.extend(os.read(master, 4096))
        before, _, shown[:] = shown.partition(answer.encode())
        return before.decode()

    with subprocess.Popen(
        ["bash", "--norc", "--noediting", "+o", "history", "-i"],
        **dict.fromkeys(["stdin", "stdout", "stderr"], terminal),
        cwd=tmp_path,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as shell:
        try:
            line = shlex.join([program, "run", "--restarts=9", "--", sys.executable, "job.py"])
            type_and_await(f"{line}\nword\n", "got WORD\r\n")
            pid = int(type_and_await("", "\r\n"))
            type_and_await("\x1a", "Stopped")
            wait_until(lambda: state_of(pid) == "T")
            type_and_await("fg; echo status $?\n", "job.py\r\n")
            wait_until(lambda: state_of(pid) != "T")
            type_and_await("\x03", "2\r\n")
            os.kill(os.getpgid(pid), signal.SIGRTMAX)
            assert "2\r\n" not in type_and_await("", "status 5")
        finally:
            os.close(master)
            os.close(terminal)
            shell.wait(WAIT_LIMIT)


def test_orphans_end_before_the_restart(launch):
    # Like a worker of torchrun, the orphan has a session of its own. It also ignores SIGTERM.
    script = """
        [ -e pids ] && { for pid in $(cat pids); do [ -e /proc/$pid ] && exit 7; done; exit 0; }
        setsid sh -c 'trap "" TERM; sleep 60 & echo $$ $! > new; mv new pids; wait' &
        until [ -e pids ]; do sleep 0.01; done
        kill -KILL $$
    """
    status, _, errors = launch("run", "--restarts", 1, "--", "sh", "-c", script).finish()
    assert status == 0 and "which the command left behind" in errors


def test_a_process_that_must_finish_is_spared_and_awaited(launch, tmp_path):
    script = """
        [ -e started ] && { touch restarted; exit 3; }
        TENSORLEASE_LET_FINISH=1 setsid sh -c '
            touch started
            until [ -e restarted ]; do sleep 0.01; done
            sleep 0.3; touch finished' >&- 2>&- &
        until [ -e started ]; do sleep 0.01; done
        exit 1
    """
    assert launch("run", "--restarts", 1, "--", "sh", "-c", script).finish()[0] == 3
    assert (tmp_path / "finished").exists()


def test_other_processes_are_left_alone(launch):
    # The first is a child of `run` by `exec`. The second is left by a command that succeeds.
    background = "sleep 60 >&- 2>&- & echo $!"
    sibling = launch("run", "--", "false", prefix=["sh", "-c", f'{background}; exec "$@"', "sh"])
    for started in sibling, launch("run", "--", "sh", "-c", background):
        pid = int(started.finish()[1])
        assert state_of(pid) != "Z"
        os.kill(pid, signal.SIGKILL)


def test_the_job_ends_when_run_is_killed(launch):
    script = "setsid sleep 60 & echo $$ $! $TENSORLEASE_DOMAIN; wait"
    started = launch("run", "--restarts", 9, "--", "sh", "-c", script)
    *pids, name = started.read_line().split()
    started.kill()
    assert started.finish()[:2] == (-9, "")
    assert [state_of(pid) for pid in pids] == ["Z", "Z"]
    with pytest.raises(tensorlease.DomainError):
        tensorlease.Domain.join(name)

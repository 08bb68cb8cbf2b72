# SPDX-License-Identifier: Apache-2.0
"""Lists the command's subcommands, flags and JSON fields, one on each line."""

import json
import math
import re
import subprocess
import uuid

import tensorlease

TIMEOUT = 60
JSON_TYPES = {
    bool: "boolean",
    dict: "object",
    float: "number",
    int: "integer",
    list: "array",
    str: "string",
    type(None): "null",
}


def _run(command, *arguments):
    result = subprocess.run([command, *arguments], capture_output=True, text=True, timeout=TIMEOUT)
    # Status 1 is a finding, such as an absent domain. The command still prints its result then.
    assert result.returncode in (0, 1) and result.stdout, f"{arguments}: {result.stderr}"
    return result.stdout


def _usage(command, *path):
    """Reads `--help`, in which an entry is an indented line under a heading."""
    prefix = " ".join(["tensorlease", *path])
    yield prefix
    heading = None
    for line in _run(command, *path, "--help").splitlines():
        if re.fullmatch(r"\w[\w ]*:", line):
            heading = line.lower()
        elif entry := re.match(r" {2,8}(\S+(?: \S+)*)", line):
            words = re.split(r"[ ,]+", entry[1])
            if flags := [word for word in words if word.startswith("-")]:
                values = [word for word in words if word not in flags]
                yield from (f"{prefix} {flag}{' VALUE' if values else ''}" for flag in flags)
                for default in re.findall(r"=(\S+)", " ".join(values)):
                    yield f"{prefix} {flags[-1]} defaults to {default}"
            elif heading == "subcommands:":
                for name in words:
                    yield from _usage(command, *path, name)
            elif heading == "positionals:":
                yield f"{prefix} ARGUMENT{'...' if '...' in words else ''}"


def _fields(value, path=""):
    yield f"{path or '.'} {JSON_TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")


def _json_results(command):
    """Yields each subcommand's result, on a domain that has one of everything."""
    domain = tensorlease.Domain(f"compatibility-{uuid.uuid4().hex}")
    tensor = domain.zeros(1024, "float32")
    queues = domain.queue("bounded", capacity=4), domain.queue("unbounded", capacity=math.inf)
    topic, scope = domain.topic("topic"), domain.scope("scope")
    with topic.subscribe():
        for channel in (*queues, topic):
            channel.put(tensor, timeout=TIMEOUT)
        domain.catalog().publish("entry", tensor)
        domain.ticket(tensor, scope)
        look = domain.name, f"{domain.name}-absent", "--timeout", "30"
        runs = {
            "ls": look,
            "top": (*look, "--interval", "0.05"),
            "doctor": (),
            "stress": ("--kills", "1", "--seed", "1", "--patience", "30", "--max-recovery", "30"),
        }
        for name, arguments in runs.items():
            yield name, json.loads(_run(command, name, "--json", *arguments))


def extract(command):
    usage = list(_usage(command))
    yield from usage
    for name, result in _json_results(command):
        # Whether a check has a remedy depends on the machine, so either type will do.
        fields = {
            re.sub(r"\.remedy (null|string)$", ".remedy string or null", field)
            for field in _fields(result)
        }
        yield from (f"tensorlease {name} --json prints {field}" for field in sorted(fields))

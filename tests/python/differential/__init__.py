# SPDX-License-Identifier: Apache-2.0
"""Runs the same programs on stock torch and on the drop-ins, and compares what they observe.

A program is a text. Each line is a step, `PROCESS: STATEMENT`, and statements that are joined by
` & ` run at the same time. The first process is `main`, and `start` adds others. After each step,
every process describes all its variables, so a write that shows in the wrong place is noticed at
once.

| module | job |
| --- | --- |
| `programs`, `expressions` | write a random program for a seed |
| `vocabulary` | has the names that a program can use |
| `facts` | describes a value |
| `interpreter` | runs programs, with stock torch or with drop-ins |
| `comparison` | starts two interpreters, and compares their facts |
| `differences` | lists what may differ |

`python -m differential --help` tells how to run more seeds, or a program from a file.
"""

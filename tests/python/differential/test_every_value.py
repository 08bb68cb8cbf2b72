# SPDX-License-Identifier: Apache-2.0
"""Every kind of value takes every route, which the random programs of one run need not cover."""

import pytest

from differential import expressions
from differential.comparison import compare

# In each program, VALUES stands for a list of expressions.
MAKE = "main: x1 = [evaluate(each) for each in VALUES]\n"
WRITE_ON_BOTH_SIDES = """
child: x3 = in_fork('write(x, 1)', x2)
child: write(x2, 2)
main: write(x1, 3)"""
WRITE_TO_BATCHES = """
main: batches2 = in_fork('write(x, 1)', batches1)
main: write(batches1, 2)"""
SAMPLES = "Samples(len(VALUES), 'evaluate(x[i], i=i)', VALUES)"


def channel(kind, send, receive):
    return (
        f"{MAKE}main: channel = mp.get_context('fork').{kind}\n"
        "main: start('child', 'fork', channel=channel)\n"
        f"main: [{send}(each) for each in x1] & child: x2 = [{receive}() for _ in VALUES]"
        + WRITE_ON_BOTH_SIDES
    )


ROUTES = {
    "queue": channel("Queue()", "channel.put", "channel.get"),
    "pipe": channel("Pipe()", "channel[0].send", "channel[1].recv"),
    "argument": f"{MAKE}main: start('child', 'forkserver', x2=x1){WRITE_ON_BOTH_SIDES}",
    "pool": f"""{MAKE}main: pool = mp.get_context('fork').Pool(1)
main: x2 = pool.map(Task('write(x, 1)'), x1, 1)
main: write(x2, 2)""",
    "loader": f"main: batches1 = take(DataLoader({SAMPLES}, 1, num_workers=1, collate_fn=list))"
    + WRITE_TO_BATCHES,
    "dataset": f"""{MAKE}main: dataset = Samples(1, 'seen(write(x, 1)), x', x1)
main: options = dict(num_workers=1, collate_fn=list, multiprocessing_context='forkserver')
main: batches1 = take(DataLoader(dataset, **options)){WRITE_TO_BATCHES}""",
    "collation": f"""main: pairs = [[index, index] for index in range(len(VALUES))]
main: batches1 = take(DataLoader({SAMPLES}, batch_sampler=pairs, num_workers=1))"""
    + WRITE_TO_BATCHES,
}
CASES = [
    *(("both", route) for route in ROUTES),
    *(("loader", route) for route in ("loader", "dataset", "collation")),
]


@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 40, 50)], ids=["small", "large"])
@pytest.mark.parametrize(("setup", "route"), CASES)
def test_every_value_arrives_as_on_stock(stock, interpreters, setup, route, shape):
    values = expressions.every_value(shape, stackable=route == "collation")
    program = ROUTES[route].replace("VALUES", repr(values))
    if report := compare(program, stock, interpreters[setup]):
        numbered = "\n".join(f"{index}: {value}" for index, value in enumerate(values))
        pytest.fail(f"{report.replace(repr(values), 'VALUES')}\n\n{numbered}", pytrace=False)

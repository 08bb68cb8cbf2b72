# SPDX-License-Identifier: Apache-2.0
"""An asyncio server in front of a model process, which is killed twice and loses no request."""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import queue

import torch

import tensorlease

CLIENTS, REQUESTS_EACH, LARGEST_BATCH = 8, 50, 16


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2).requires_grad_(False)


def answer_one_batch(model, requests, replies):
    # If this process dies inside the block, its whole batch goes to the next model process.
    with contextlib.ExitStack() as tasks:
        batch = []
        while len(batch) < LARGEST_BATCH:
            try:
                taken = requests.take(0 if batch else None)
            except tensorlease.TaskError as error:  # This request keeps killing the model.
                replies.put((error.task[0], None))
                continue
            except (queue.Empty, tensorlease.ClosedError):
                if batch:
                    break
                raise
            batch.append(tasks.enter_context(taken))
            if taken.attempt > 1:  # This request may be the killer, so no more join it.
                break
        numbers, inputs = zip(*batch, strict=True)
        for number, output in zip(numbers, model(torch.stack(inputs)), strict=True):
            replies.put((number, output))


def run_model(requests, replies):
    model = make_model()
    with contextlib.suppress(tensorlease.ClosedError):
        while True:
            answer_one_batch(model, requests, replies)


class Server:
    """Answers each line of JSON, which is a list of 4 numbers, with the model's output."""

    def __init__(self):
        domain = tensorlease.Domain()
        self.requests, self.replies = domain.queue("requests"), domain.queue("replies")
        self.numbers, self.waiting = itertools.count(), {}
        self.model, self.restarts = None, 0

    async def keep_model_running(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])  # A restart then takes milliseconds.
        while True:
            self.model = context.Process(target=run_model, args=(self.requests, self.replies))
            self.model.start()
            await asyncio.to_thread(self.model.join)
            if self.model.exitcode == 0:
                return self.replies.close()
            self.restarts += 1

    async def pass_replies_on(self):
        async for number, output in self.replies:
            # A reply comes twice if the model died after it had sent that reply.
            if (waiter := self.waiting.pop(number, None)) is not None:
                waiter.set_result(None if output is None else output.tolist())

    async def handle_client(self, reader, writer):
        with contextlib.closing(writer):
            async for line in reader:
                values = torch.tensor(json.loads(line), dtype=torch.float32).reshape(4)
                number = next(self.numbers)
                reply = self.waiting[number] = asyncio.get_running_loop().create_future()
                await self.requests.put_async((number, values))
                writer.write(json.dumps(await reply).encode() + b"\n")


async def run_client(port, server, kill_at):
    model, right = make_model(), 0
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        for step in range(REQUESTS_EACH):
            values = torch.full((4,), float(step))
            writer.write(json.dumps(values.tolist()).encode() + b"\n")
            if step in kill_at:
                server.model.kill()
            output = torch.tensor(json.loads(await reader.readline()))
            right += torch.allclose(output, model(values), atol=1e-4)
    return right


async def main():
    server = Server()
    async with asyncio.TaskGroup() as group:
        group.create_task(server.keep_model_running())
        group.create_task(server.pass_replies_on())
        try:
            async with await asyncio.start_server(server.handle_client, "127.0.0.1") as listener:
                port = listener.sockets[0].getsockname()[1]
                kills = [(10, 30)] + [()] * (CLIENTS - 1)
                right = await asyncio.gather(*(run_client(port, server, at) for at in kills))
        finally:
            server.requests.close()
    total = CLIENTS * REQUESTS_EACH
    print(f"{sum(right)} of {total} answers are right, after {server.restarts} restarts.")


if __name__ == "__main__":
    asyncio.run(main())

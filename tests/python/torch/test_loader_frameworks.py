# SPDX-License-Identifier: Apache-2.0
"""`install` reaches the loaders that frameworks build."""

import contextlib
import gc
import os

import loading
import torch
from loading import worker_count
from torch.utils import data

import tensorlease.torch

pytestmark = loading.more_workers_than_cores

os.environ["HF_HUB_OFFLINE"] = "1"
EPOCHS = 7


@contextlib.contextmanager
def installed():
    tensorlease.torch.install()
    try:
        yield
    finally:
        tensorlease.torch.uninstall()


def with_and_without(train):
    with installed():
        ours = train()
    gc.collect()
    return ours, train()


def test_install_and_uninstall_switch_a_loader_that_exists_and_can_be_repeated():
    def default_collation_is_ours():
        return next(iter(loader))

    def collate(_samples):
        return tensorlease.is_shared(data.default_collate([torch.ones(1)]))

    loader = data.DataLoader(range(1), num_workers=1, collate_fn=collate)
    with installed(), installed():
        assert default_collation_is_ours()
    assert not default_collation_is_ours()


def test_persistent_workers_go_on_after_uninstall():
    loader = data.DataLoader(range(9), None, num_workers=1, persistent_workers=True)
    with installed():
        old = iter(loader)
    new = iter(loader)
    del old
    assert list(new) == list(range(9))


def test_accelerate_has_the_same_losses_and_a_flat_process_count():
    from accelerate import Accelerator

    dataset = loading.Mapped(lambda index: (torch.rand(4) + index, torch.rand(1)), 8)

    def train():
        torch.manual_seed(0)
        accelerator = Accelerator(cpu=True)
        options = {"batch_size": 4, "num_workers": 1, "persistent_workers": True}
        model = torch.nn.Linear(4, 1)
        model, optimizer, training = accelerator.prepare(
            model,
            torch.optim.SGD(model.parameters(), 0.01),
            data.DataLoader(dataset, shuffle=True, **options),
        )
        losses, workers = [], []
        for _ in range(EPOCHS):
            for inputs, targets in training:
                optimizer.zero_grad()
                accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
                optimizer.step()
            # The accelerator keeps every loader that it has prepared.
            for inputs, targets in accelerator.prepare(data.DataLoader(dataset, **options)):
                losses.append(torch.nn.functional.mse_loss(model(inputs), targets).item())
            workers.append(worker_count())
        return losses, workers

    (losses, workers), (stock_losses, stock_workers) = with_and_without(train)
    assert losses == stock_losses
    assert workers == [2, 3, 4, 4, 4, 4, 4]
    assert stock_workers[-1] == 1 + EPOCHS


def test_trainer_has_the_same_losses_and_a_flat_process_count(tmp_path):
    import transformers

    def tokens(_index):
        ids = torch.randint(32, (8,))
        return {"input_ids": ids, "labels": ids}

    def train():
        workers, shared = [], set()

        class Count(transformers.TrainerCallback):
            def on_evaluate(self, *_args, **_kwargs):
                workers.append(worker_count())

        transformers.set_seed(0)
        sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
        config = transformers.GPT2Config(vocab_size=32, bos_token_id=0, eos_token_id=0, **sizes)
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=4,
            eval_strategy="epoch",
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
            report_to="none",
            dataloader_num_workers=2,
            dataloader_persistent_workers=True,
        )

        def collate(samples):
            batch = data.default_collate(samples)
            return batch | {"is_ours": tensorlease.is_shared(batch["labels"])}

        class Trainer(transformers.Trainer):
            def _prepare_inputs(self, inputs):
                shared.add(inputs.pop("is_ours"))
                return super()._prepare_inputs(inputs)

        dataset = loading.Mapped(tokens, 8)
        model = transformers.GPT2LMHeadModel(config)
        trainer = Trainer(model, arguments, collate, dataset, dataset, callbacks=[Count])
        trainer.train()
        logs = trainer.state.log_history
        return (
            [log[key] for log in logs for key in ("loss", "eval_loss") if key in log],
            workers,
            shared,
        )

    (losses, workers, shared), (stock_losses, _, stock_shared) = with_and_without(train)
    assert (shared, stock_shared) == ({True}, {False})
    assert len(losses) == 3 * EPOCHS
    assert losses == stock_losses
    assert workers == [4] * EPOCHS

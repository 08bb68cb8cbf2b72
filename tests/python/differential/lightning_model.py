# SPDX-License-Identifier: Apache-2.0
"""Defines the model that Lightning trains. The ranks that it spawns can import this module."""

import json

import lightning
import torch
from torch.utils import data

from differential.facts import is_in_domain


class NoisySamples(data.TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + torch.rand(4), target


class Model(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.layer, self.folder = torch.nn.Linear(4, 1), folder
        self.samples = NoisySamples(torch.rand(16, 4), torch.rand(16, 1))
        self.losses, self.in_domain = [], []

    def _loader(self, **options):
        # A spawned rank would spawn its workers too, and each would import Lightning.
        return data.DataLoader(self.samples, 4, multiprocessing_context="fork", **options)

    def train_dataloader(self):
        return self._loader(shuffle=True, num_workers=2, persistent_workers=True)

    def val_dataloader(self):
        return self._loader(num_workers=1)

    def training_step(self, batch, _index):
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        self.losses.append(loss.item())
        self.in_domain.append(is_in_domain(batch[0]))
        return loss

    def validation_step(self, batch, index):
        return self.training_step(batch, index)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)

    def on_train_end(self):
        record = {"losses": self.losses, "in_domain": self.in_domain}
        (self.folder / f"rank-{self.global_rank}.json").write_text(json.dumps(record))


class Checkpoint(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(module.folder / f"epoch-{trainer.current_epoch}.ckpt")


def prepare(folder, **options):
    """Returns a new model and a trainer, which leaves most of its loaders' epochs by `break`."""
    lightning.seed_everything(0, workers=True, verbose=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        limit_train_batches=3,
        limit_val_batches=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    )
    return Model(folder), trainer

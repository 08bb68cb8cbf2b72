# SPDX-License-Identifier: Apache-2.0
"""Uses real frameworks as their users do, and writes what each gives to a JSON file.

    python -m differential.frameworks stock|ours FOLDER NAME...

The data is made here, and the ranks of `ddp_spawn` meet on the loopback interface.
"""

import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

from differential import facts
from differential.facts import is_in_domain

IS_OURS = sys.argv[1] == "ours"
if not IS_OURS:
    # Any import of the package fails in the control and in its children.
    sys.modules["tensorlease"] = None


def describe(value):
    return facts.describe({"value": value})


def lightning_resume(folder):
    from differential import lightning_model as model

    def fit(epochs, **options):
        module, trainer = model.prepare(folder, max_epochs=epochs, callbacks=[model.Checkpoint()])
        trainer.fit(module, **options)
        return module

    first, resumed = fit(2), fit(4, ckpt_path=folder / "epoch-1.ckpt")
    result = first.losses, resumed.losses, describe(resumed.state_dict())
    return result, first.in_domain + resumed.in_domain


def lightning_ddp_spawn(folder):
    from differential import lightning_model as model

    module, trainer = model.prepare(folder, max_epochs=2, devices=2, strategy="ddp_spawn")
    trainer.fit(module)
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    result = [rank["losses"] for rank in ranks], describe(module.state_dict())
    return result, [flag for rank in ranks for flag in rank["in_domain"]]


def hugging_face_datasets(_folder):
    import datasets
    import tokenizers
    import transformers

    words = ["[PAD]", *"abcdefgh"]
    vocabulary = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)})
    core = tokenizers.Tokenizer(vocabulary)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(words[1:], rng.integers(1, 12))) for _ in range(22)]
    table = datasets.Dataset.from_dict({"text": texts, "label": [len(text) % 2 for text in texts]})
    table = table.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns="text")

    def epochs(dataset, kind, **options):
        collate = transformers.DataCollatorWithPadding(tokenizer, return_tensors=kind)
        loader = data.DataLoader(dataset, 4, num_workers=2, collate_fn=collate, **options)
        for epoch in range(2):
            if isinstance(dataset, data.IterableDataset):
                dataset.set_epoch(epoch)
            yield from loader

    # A stream tells its persistent workers the epoch through a shared tensor.
    stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)
    tensors = [
        *epochs(table.with_format("torch"), "pt", shuffle=True),
        *epochs(stream, "pt", persistent_workers=True),
    ]
    result = describe([tensors, list(epochs(table, "np"))])
    return result, [is_in_domain(batch["input_ids"]) for batch in tensors]


def timm_loader(folder):
    from PIL import Image
    from timm.data import FastCollateMixup, ImageDataset, create_loader

    rng = np.random.default_rng(0)
    for index in range(12):
        path = folder / f"class-{index % 3}" / f"{index}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(256, size=(40 + index, 48, 3), dtype=np.uint8)).save(path)
    training = {"is_training": True, "re_prob": 0.5, "auto_augment": "rand-m9-mstd0.5"}
    variants = (
        training | {"use_prefetcher": False},
        training | {"collate_fn": FastCollateMixup(cutmix_alpha=1, num_classes=3)},
        training | {"use_multi_epochs_loader": True},
        {"persistent_workers": False},
    )
    batches, in_domain = [], []
    for options in variants:
        dataset = ImageDataset(str(folder))
        loader = create_loader(dataset, 32, 4, num_workers=2, device=torch.device("cpu"), **options)
        batches += [*loader, *loader]
        # The prefetcher converts the images, so only the loader inside it shows their memory.
        in_domain += [is_in_domain(images) for images, _ in getattr(loader, "loader", loader)]
    return describe(batches), in_domain


def _add_one(tensors):
    tensors["nested", "rewards"].add_(1)
    return tensors


def tensordict_memmap(folder):
    from tensordict import TensorDict

    if IS_OURS:
        import tensorlease.multiprocessing as mp
    else:
        import torch.multiprocessing as mp

    def make():
        fields = {"observations": torch.rand(8, 3, 5), "nested": {"rewards": torch.arange(8.0)}}
        return TensorDict(fields, [8])

    results, in_domain = [], []
    with mp.get_context("fork").Pool(1) as pool:
        files = folder / "files"
        for tensors in make().memmap_(files), make().memmap_(), make().share_memory_(), make():
            # The worker's write reaches the sender's memory, and the files.
            returned = pool.apply(_add_one, (tensors,))
            returned["observations"].mul_(2)
            loader = data.DataLoader(tensors, 3, True, num_workers=2, collate_fn=_as_it_is)
            batches = list(loader)
            for each in tensors, returned, *batches:
                results += [each.is_memmap(), each.is_shared(), describe(_leaves(each))]
            in_domain += [is_in_domain(batch["observations"]) for batch in batches]
    return [results, describe(_leaves(TensorDict.load_memmap(files)))], in_domain


def _as_it_is(batch):
    return batch


def _leaves(tensors):
    return dict(sorted(tensors.items(include_nested=True, leaves_only=True), key=str))


def main():
    if IS_OURS:
        import tensorlease.torch

        tensorlease.torch.install()
    torch.set_num_threads(1)
    for name in sys.argv[3:]:
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        folder = Path(sys.argv[2], name)
        folder.mkdir()
        result, in_domain = globals()[name](folder)
        (folder / "outcome.json").write_text(json.dumps({"result": result, "in_domain": in_domain}))


if __name__ == "__main__":
    main()

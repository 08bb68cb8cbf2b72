# SPDX-License-Identifier: Apache-2.0
"""Makes the loader suite's workloads, as programs that know nothing of tensorlease would.

A workload imports its own libraries, so that the others run without them.
"""

import io
import os
import random
import tarfile

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from workloads import Repeated, Workload, ready


def _images():
    return [torch.rand(3, 224, 224) for _ in range(67)]


def images():
    return ready([(image, label) for label, image in enumerate(_images())], 64)


def torch_stack():
    return ready(_images(), 64, torch.stack)


def numpy_stack():
    return ready([image.numpy() for image in _images()], 64, np.stack)


def collate_sequences(sequences):
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    return pad_sequence(sequences, batch_first=True), lengths


def sequences():
    rng = random.Random(0)
    samples = [torch.rand(rng.randint(1200, 2400), 128) for _ in range(37)]
    return ready(samples, 32, collate_sequences)


def collate_on_canvas(pictures):
    height = max(picture.shape[1] for picture in pictures)
    width = max(picture.shape[2] for picture in pictures)
    batch = torch.zeros(len(pictures), 3, height, width)
    for place, picture in zip(batch, pictures, strict=True):
        place[:, : picture.shape[1], : picture.shape[2]].copy_(picture)
    return batch


def canvas():
    rng = random.Random(0)
    samples = [torch.rand(3, rng.randint(384, 512), rng.randint(384, 512)) for _ in range(19)]
    return ready(samples, 16, collate_on_canvas)


def new_volume(label):
    return torch.full((192, 128, 128), float(label)), label


def volumes():
    return Workload(Repeated(range(11), new_volume), 4)


def tokens():
    keys = "input_ids", "attention_mask", "token_type_ids", "labels"
    samples = [{key: torch.full((512,), label) for key in keys} for label in range(1021)]
    return Workload(Repeated(samples), 16)


def collate_detections(samples):
    pictures, targets = zip(*samples, strict=True)
    return torch.stack(pictures), list(targets)


def detection():
    def sample(label):
        objects = 1 + label % 20
        return torch.randint(256, (3, 224, 224), dtype=torch.uint8), {
            "boxes": torch.rand(objects, 4),
            "labels": torch.randint(80, (objects,)),
            "area": torch.rand(objects),
            "iscrowd": torch.zeros(objects, dtype=torch.int64),
            "image_id": torch.tensor([label]),
            "orig_size": torch.tensor([480, 640]),
            "size": torch.tensor([224, 224]),
        }

    return ready([sample(label) for label in range(67)], 16, collate_detections)


def jpeg():
    import photographs

    return photographs.workload()


def hugging_face():
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1}, "[UNK]"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    rng = random.Random(0)

    def sample(label):
        ids = rng.choices(range(2, 30_000), k=rng.randint(64, 512))
        return {"input_ids": ids, "attention_mask": [1] * len(ids), "label": label}

    return ready([sample(label) for label in range(352)], 32, DataCollatorWithPadding(tokenizer))


def _mixed_classes(batch):
    """Mixup blends each target with its mirror in the batch, so their sum is not random."""
    targets = batch[1].numpy()
    return np.flatnonzero(targets[0] + targets[-1] > 0.5).tolist()


def timm_mixup():
    from timm.data import FastCollateMixup

    pictures = np.random.default_rng(0).integers(256, size=(67, 3, 224, 224), dtype=np.uint8)
    samples = [(picture, label) for label, picture in enumerate(pictures)]
    return ready(samples, 64, FastCollateMixup(mixup_alpha=0.8), labels=_mixed_classes)


def _shard_of(jpegs, labels):
    """Returns the path of a tar file, which lasts as long as this process and its children."""
    path = f"/proc/self/fd/{os.memfd_create('shard')}"
    with tarfile.open(path, "w") as shard:
        for number, label in enumerate(labels):
            for ending, data in ("jpg", jpegs[label % len(jpegs)]), ("cls", b"%d" % label):
                member = tarfile.TarInfo(f"{number:06}.{ending}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    return path


def web_dataset():
    import photographs
    from webdataset import WebDataset

    batch_size = 24
    shard = _shard_of(photographs.jpegs(), [*range(batch_size)] * 10)
    samples = WebDataset([shard, shard], shardshuffle=False).decode("pil").to_tuple("jpg", "cls")
    batches = samples.map_tuple(photographs.augment, int).batched(batch_size).repeat()
    return Workload(batches, None, labels=photographs.labels_of)

# SPDX-License-Identifier: Apache-2.0
"""Loads the shared model and its weights. Run as a program, this module downloads the model."""

import contextlib
import os
import pickle
import warnings

import huggingface_hub
import local_ray
import torch
import transformers

import tensorlease.torch

MODEL = "distilbert/distilgpt2"
TOKENS = 16


def find_files(download=False):
    files = ["config.json", "generation_config.json", "model.safetensors"]
    return huggingface_hub.snapshot_download(
        MODEL, allow_patterns=files, local_files_only=not download
    )


def load_normally():
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(find_files())


def without_weights():
    config = transformers.AutoConfig.from_pretrained(find_files())
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def weights_of(model):
    """Returns the model's weights by name. Tied weights appear once."""
    return {name: weight.detach() for name, weight in model.named_parameters()}


def logits_of(model):
    with torch.inference_mode():
        return model(torch.arange(TOKENS)[None], use_cache=False).logits


def warm_up():
    """Runs one layer with random weights, which pages in the code and gives BLAS its buffers."""
    config = transformers.AutoConfig.from_pretrained(find_files())
    config.update({"n_layer": 1, "n_positions": TOKENS, "vocab_size": 1024})
    config.bos_token_id = config.eos_token_id = None
    logits_of(transformers.AutoModelForCausalLM.from_config(config).eval())


def _assign(model, weights):
    model.load_state_dict(weights, strict=False, assign=True)
    model.lm_head.weight = model.transformer.wte.weight


class Source:
    """A source gives weights to several processes.

    The publisher calls `start`, `publish` and `stop`, and the readers call `connect` and `attach`.
    `connect` is given what `start` returned, and `attach` what `publish` returned.
    """

    def start(self):
        pass

    def connect(self, address):
        pass

    def publish(self):
        pass

    def stop(self):
        pass


class Catalog(Source):
    def publish(self):
        self._domain = tensorlease.Domain(f"bench-{os.getpid()}")
        tensorlease.torch.publish_state_dict(self._domain.catalog(), MODEL, load_normally())
        return self._domain.name

    def attach(self, model, domain):
        tensorlease.torch.load_state_dict(tensorlease.Domain.join(domain).catalog(), MODEL, model)


class File(Source):
    def __init__(self, read):
        self._read = read

    def attach(self, model, _):
        _assign(model, self._read())


class RayStore(Source):
    def start(self):
        self._running = contextlib.ExitStack()
        self._ray = self._running.enter_context(local_ray.cluster())
        return self._ray.get_runtime_context().gcs_address

    def connect(self, address):
        self._ray = local_ray.join(address)
        # Ray imports many modules in its first call, which must not be measured.
        self._ray.get(self._ray.put(torch.ones(1).numpy()))
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    def publish(self):
        arrays = {name: weight.numpy() for name, weight in weights_of(load_normally()).items()}
        return self._ray.cloudpickle.dumps(self._ray.put(arrays))

    def attach(self, model, reference):
        arrays = self._ray.get(pickle.loads(reference))
        _assign(model, {name: torch.from_numpy(array) for name, array in arrays.items()})

    def stop(self):
        self._running.close()


if __name__ == "__main__":
    try:
        find_files()
    except huggingface_hub.errors.LocalEntryNotFoundError:
        find_files(download=True)

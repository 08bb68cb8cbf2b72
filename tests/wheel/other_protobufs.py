# SPDX-License-Identifier: Apache-2.0
"""Imports two packages in the order given, and has both use their protobufs in turn.

Usage: python other_protobufs.py FIRST SECOND
"""

import importlib
import os
import subprocess
import sys
import tempfile

import numpy

WAIT_LIMIT = 120
HOST = """
import sys, tensorlease
domain = tensorlease.Domain(sys.argv[1])
print(flush=True)
for ticket in domain.queue("requests"):
    domain.queue("replies").put({"doubled": domain.copy(tensorlease.redeem(ticket).numpy() * 2)})
"""


def sigmoid_by_tensorflow(values):
    """TensorFlow's C++ writes the tensor and the graph as protobuf messages, and parses them."""
    import tensorflow as tf

    parsed = tf.io.parse_tensor(tf.io.serialize_tensor(values), tf.float32)
    graph = tf.function(lambda x: tf.sigmoid(x)).get_concrete_function(parsed).graph
    imported = tf.compat.v1.wrap_function(
        lambda x: tf.graph_util.import_graph_def(
            graph.as_graph_def(), {"x:0": x}, [graph.outputs[0].name]
        ),
        [tf.TensorSpec.from_tensor(parsed)],
    )
    return imported(parsed)[0].numpy()


def sigmoid_by_onnxruntime(values):
    """ONNX Runtime parses a model, which is a protobuf message, writes it, and parses that."""
    import onnxruntime
    from onnxruntime.datasets import get_example

    with tempfile.NamedTemporaryFile(suffix=".onnx") as saved:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = saved.name
        onnxruntime.InferenceSession(get_example("sigmoid.onnx"), options)
        return onnxruntime.InferenceSession(saved.name).run(None, {"x": values})[0]


def main(order):
    # With global symbols, whichever protobuf is loaded first would serve the other package too.
    first, second = order
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | os.RTLD_GLOBAL)
    importlib.import_module(first)
    sys.setdlopenflags(flags)
    importlib.import_module(second)
    import tensorlease

    (other,) = set(order) - {"tensorlease"}
    sigmoid = {"tensorflow": sigmoid_by_tensorflow, "onnxruntime": sigmoid_by_onnxruntime}[other]
    name = f"other-protobufs-{os.getpid()}"
    with subprocess.Popen([sys.executable, "-c", HOST, name], stdout=subprocess.PIPE) as host:
        try:
            host.stdout.readline()
            domain = tensorlease.Domain.join(name)
            values = numpy.linspace(-3, 3, 60, dtype=numpy.float32).reshape(3, 4, 5)
            for _ in range(3):
                expected = 2 / (1 + numpy.exp(-values))
                domain.queue("requests").put(domain.ticket(domain.copy(sigmoid(values))))
                values = domain.queue("replies").get(timeout=WAIT_LIMIT)["doubled"]
                numpy.testing.assert_allclose(values, expected, rtol=1e-5)
        finally:
            host.kill()
    print(other, sys.modules[other].__version__)


if __name__ == "__main__":
    main(sys.argv[1:])

# SPDX-License-Identifier: Apache-2.0
"""The Python half of the object codec, which turns objects into messages.

- `pickling` has the pickler, with its three policies: copy, share in place, and snapshot.
- `pickle_rules` lets the native module treat plain instances as pickle does, without a pickler.
- `transport` has the state of the send or the receive in progress, and the scopes of tickets.
- `handles` has the reducers of domains, channels and tensors.
- `ndarrays` sends the numpy arrays that a domain made by reference.
- `jax_arrays` sends a JAX array as a numpy array.
- `cross_domain` sends a tensor through a channel of another domain.
- `fragments` reads a pickle that lies in several buffers.
"""

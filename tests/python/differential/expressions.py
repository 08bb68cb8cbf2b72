# SPDX-License-Identifier: Apache-2.0
"""Writes random expressions for the values that a program sends.

An expression starts from a three-dimensional array or tensor, whose values depend on `i`. Each
template in the tables below wraps the expression so far, which `{}` stands for.
"""

SMALL_SHAPES = (2, 3, 4), (3, 2, 2), (4, 5, 3), (2, 2, 2), (3, 8, 8)
# The sizes lie on both sides of each size at which numpy or the transport changes its method.
LARGE_SHAPES = (3, 16, 24), (3, 40, 50), (8, 64, 48), (6, 128, 100), (5, 256, 220)

COMMON_DTYPES = "float32", "float32", "float64", "float16", "int64", "int32", "uint8", "bool"
ODD_TENSOR_DTYPES = "bfloat16", "int8", "int16", "complex64"
NEW_TENSOR_DTYPES = "uint16", "float8_e4m3fn"
ODD_ARRAY_DTYPES = (
    *map(repr, [">f4", ">i2", "c8", "g", "q", "u8", "U3", "S2", "M8[s]", "m8[ms]", "O", "T"]),
    "[('a', 'u1'), ('b', '>f8')]",
    "np.dtype([('a', 'u1'), ('b', 'f4', (2,))], align=True)",
    "np.dtype('f4', metadata={'unit': 'm'})",
)

# These views keep three dimensions.
SLICES = "{}", "{}", "{}", "{}[::2]", "{}[..., 1:]", "{}[1:2]", "{}[:, :1]", "{}.swapaxes(0, 1)"
TENSOR_VIEWS = *SLICES, "{}.permute(2, 0, 1)", "{}.mT"
ARRAY_VIEWS = *SLICES, "{}.T", "{}.transpose(2, 0, 1)", "np.asfortranarray({})"

# Default collation can stack the results of these.
RESHAPES = "{}", "{}", "{}", "{}", "{}[0]", "{}[:, 0]", "{}[0, 0]", "{}[None]", "{}[:0]"
TENSOR_FORMS = (
    *RESHAPES,
    "{}[0, 0, 0]",
    "{}.expand(2, -1, -1, -1)",
    "{}.flatten().repeat(2).unfold(0, 3, 1)",
    "{}[None].contiguous(memory_format=torch.channels_last)",
    "{}.diagonal()",
    "{}.share_memory_()",
    "tagged({}, TaggedTensor)",
)
ARRAY_FORMS = *RESHAPES, "{}[0, 0, 0, ...]", "broadcast({})", "windows({})", "read_only({})"

ODD_TENSOR_FORMS = (
    "torch.nn.Parameter({}, requires_grad=False)",
    "torch.nn.Parameter({}.float())",
    "with_gradient({}.double())",
    "inference({})",
    "tagged({}, torch.Tensor)",
    "tagged({}, RegisteredTensor)",
    "{}.flatten().clone().view(torch.uint8)[1:]",
    "{}.untyped_storage()",
    "{}.to('meta')",
    "{}[0].float().to_sparse()",
    "{}[0].float().to_sparse_csr()",
    "torch.nested.nested_tensor([{}[0, 0].float(), torch.ones(2)], layout=torch.jagged)",
    "torch.nested.nested_tensor([{}[0, 0].float(), torch.ones(2)])",
    "(lambda t: (t, t[1:], t.mT, t))({})",
    "(lambda t: [t[:1], t[1:]])({})",
    "(lambda t: [t[..., :2], t[..., 1:], t[0, 0]])({})",
    "(lambda t: [t[::2], t[1::2]])({})",
    "(lambda t: [t.view(torch.uint8), t])({}.flatten().clone())",
    "(lambda t: [tagged(t, TaggedTensor), t.detach()])({})",
)
ODD_ARRAY_FORMS = (
    "{}[::-1]",
    "{}[:, ::-1].T",
    "{}.diagonal()",
    "unaligned({})",
    "in_file({})",
    "tagged({}, TaggedArray)",
    "tagged({}, RegisteredArray)",
    "{}.view(np.recarray)",
    "{}[0].view(np.matrix)",
    "(lambda a: (a, a[1:], a.T, a))({})",
    "(lambda a: [a, a[...]])({})",
)

SCALARS = "i", "i / 4", "i > 1", "str(i)", "np.float32(i)", "b'bytes'"
ODD_OBJECTS = (
    "None",
    "2 ** 70 + i",
    "bytearray(b'abc')",
    "{i, 1.5}",
    "range(i)",
    "torch.Size([i, 2])",
    "torch.float16",
    "tied_model()",
    "tied_model().state_dict()",
    "np.ma.masked_less(array('f4', (2, 3), i), 3)",
    "torch.from_numpy(array('f4', (3, 4), i)[1:])",
    "torch.from_numpy(in_file(array('f4', (3, 4), i)))",
)
LARGE_OBJECTS = "str(i) * 70_000", "bytes([i]) * 70_000", "bytearray(70_000)"

CONTAINERS = (
    "({}, {})",
    "[{}, {}]",
    "{{'a': {}, 'b': {}}}",
    "{{7: {}, 'nested': [{}]}}",
    "Pair({}, {})",
    "collections.OrderedDict(b={}, a={})",
)
ODD_CONTAINERS = (
    "Record([{}, {}])",
    "Locked(({}, {}))",
    "LockedForCopyreg(({}, {}))",
    "collections.defaultdict(list, a={}, b={})",
    "[[{}]] * 2 + [{}]",
)


def value(rng, *, small=False, stackable=False, depth=0):
    """Returns an expression in `i`.

    A `small` value's pickle fits in a pipe's buffer. Default collation takes a `stackable` value.
    """

    def choose(common, odd, odd_share=0.4):
        return rng.choice(odd if not stackable and rng.random() < odd_share else common)

    if rng.random() < (0.55, 0.2, 0)[depth]:
        parts = (value(rng, small=small, stackable=stackable, depth=depth + 1) for _ in range(2))
        return choose(CONTAINERS, ODD_CONTAINERS).format(*parts)
    if rng.random() < 0.12:
        return choose(SCALARS, ODD_OBJECTS if small else ODD_OBJECTS + LARGE_OBJECTS, 0.8)

    shape = rng.choice(SMALL_SHAPES)
    if not small and rng.random() < 0.4:
        shape = rng.choices(LARGE_SHAPES, (6, 6, 4, 2, 1))[0]
    if rng.random() < 0.5:
        form = choose(TENSOR_FORMS, ODD_TENSOR_FORMS)
        # Stock torch cannot unpickle a subclass that has one of the new dtypes.
        new_dtypes = () if "TaggedTensor" in form else NEW_TENSOR_DTYPES
        dtype = rng.choice(COMMON_DTYPES + ODD_TENSOR_DTYPES + new_dtypes)
        return form.format(rng.choice(TENSOR_VIEWS).format(f"tensor({dtype!r}, {shape}, i)"))
    dtype = choose([repr(name) for name in COMMON_DTYPES], ODD_ARRAY_DTYPES)
    if dtype in ("'O'", "'T'"):
        # Such arrays are slow to describe, and some of numpy's views refuse them.
        return rng.choice(ARRAY_VIEWS).format(f"array({dtype}, {SMALL_SHAPES[0]}, i)")
    view = rng.choice(ARRAY_VIEWS).format(f"array({dtype}, {shape}, i)")
    return choose(ARRAY_FORMS, ODD_ARRAY_FORMS).format(view)


def every_value(shape, *, stackable=False):
    """Returns an expression for each form, view and dtype, with one variation at a time."""
    tensor, array = f"tensor('float32', {shape}, i)", f"array('float32', {shape}, i)"
    tensor_forms, array_forms = TENSOR_VIEWS + TENSOR_FORMS, ARRAY_VIEWS + ARRAY_FORMS
    array_dtypes, objects = [repr(name) for name in COMMON_DTYPES], SCALARS
    if not stackable:
        tensor_forms += ODD_TENSOR_FORMS
        array_forms += ODD_ARRAY_FORMS
        array_dtypes += ODD_ARRAY_DTYPES
        objects += ODD_OBJECTS + LARGE_OBJECTS
    tensor_dtypes = COMMON_DTYPES + ODD_TENSOR_DTYPES + NEW_TENSOR_DTYPES
    containers = CONTAINERS if stackable else CONTAINERS + ODD_CONTAINERS
    expressions = [
        *(form.format(tensor) for form in tensor_forms),
        *(form.format(array) for form in array_forms),
        *(f"tensor({dtype!r}, {shape}, i)" for dtype in tensor_dtypes),
        *(f"array({dtype}, {shape}, i){view}" for dtype in array_dtypes for view in ("", ".T")),
        *(container.format(tensor, array) for container in containers),
        *objects,
    ]
    return list(dict.fromkeys(expressions))

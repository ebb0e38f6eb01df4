"""Random changes to bytes, and to the JSON and arrays behind a checksum, which random bytes would never reach."""

import copy

import numpy as np

ODD_VALUES = [
    None,
    True,
    False,
    0,
    1,
    -1,
    2,
    3,
    17,
    2**31,
    2**63,
    10**30,
    -(2**40),
    0.5,
    1e308,
    1e-320,
    "",
    "x",
    [],
    {},
]
ODD_BYTES = [
    b"\0",
    b"\xff\xff\xff\x7f",
    b'"',
    b",",
    b";",
    b"\n",
    b"\t",
    b"[" * 2000,
    b"9" * 30,
    b"-",
    b"e",
    b"nan",
    b"\xc3",
]


def changed_bytes(content, random):
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 6])):
        at = random.randrange(min(len(content), random.choice([128, 1 << 30])) + 1)
        other = random.randrange(len(content) + 1)
        new = random.choice([random.randbytes(1), random.choice(ODD_BYTES), content[other : other + 12], b""])
        content[at : at + random.choice([0, 1, len(new), 9, 1 << 30 if random.random() < 0.1 else 1])] = new
    return bytes(content)


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def changed_tree(tree, random):
    root = [copy.deepcopy(tree)]
    for _ in range(random.choice([1, 1, 2, 3])):
        found = list(places(root))
        (holder, key), (other, other_key) = random.choice(found), random.choice(found)
        old, kind = holder[key], random.randrange(6)
        if kind == 0 and holder is not root:
            del holder[key]
        elif kind == 1 and isinstance(old, list):
            holder[key] = old * random.choice([0, 2, 50])
        elif kind == 2 and isinstance(old, dict) and isinstance(other_key, str):
            old[other_key] = copy.deepcopy(other[other_key])
        elif kind == 3 and type(old) is int:
            holder[key] = old + random.choice([-1, 1, 16])
        else:
            holder[key] = copy.deepcopy(other[other_key] if kind == 4 else random.choice(ODD_VALUES))
    return root[0]


def changed_arrays(arrays, random):
    name = random.choice(sorted(arrays))
    array, kind = arrays[name].copy(), random.randrange(5)
    with np.errstate(all="ignore"):
        if kind == 0:
            array = array.astype(random.choice(["f2", "f4", "f8", "i1", "u1", "i4", "i8", "?"]))
        elif kind == 1:
            array = random.choice(
                [array.T, array.ravel(), array[None], array.ravel()[:0], array.sum(dtype=array.dtype)]
            )
        elif kind == 2:
            array = np.resize(array, [max(0, size + random.choice([-1, 0, 1, 4])) for size in array.shape])
        elif array.size:
            raw = array.reshape(-1).view(np.uint8)
            raw[random.randrange(raw.size) :][: random.choice([1, 4, 1 << 30])] = random.choice([0, 127, 128, 255])
    return arrays | {name: np.asarray(array)}

"""Seeded ways to damage bytes, JSON values and checkpoints."""

import gzip
import io
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import Any

import torch

PUMPED_BYTES = 60_000  # enough for work that grows with the square of the length to show as a hang

TOKENS = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"#$%&'()*,-.0:;<=>?@[\\]^_`a{|}~\x80\xc3\xff"),
    *(token.encode() for token in ("\ufeff", "\u2581", "\u2028", "²", "İ", "\r\n", "\n\n", "\\ud800", "\\u0000")),
    *(b"null", b"NaN", b"1e999", b"-1", b"9" * 400, b"../", b"!!int ", b"!!set ", b"&a ", b"*a", b"<<: ", b"? ", b"- "),
    *(b"[[", b"]]", b"((", b"))", b"{{", b"}}", b"{%", b"```", b"%%", b"<!--", b"^^", b"==", b"---\n", b" = ", b"$$"),
    *(b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(8)),
]
VALUES: list[Any] = [
    *(None, True, False, 0, 1, -1, 2, 7, 300, 2**16, 2**24, 2**31, 2**63, 10**400, 0.5, 1e-300, 1e300),
    *(math.nan, math.inf, "", " ", "a", "0", "\0", "\ud800", "../x", "./", "x" * 5000, "user", "(a*)*b", "[EOS]"),
    *([], {}, [[]], [None], [0], ["a"], [{}], {"a": None}, {"": {}}, {"0": "a"}),
]


def mutated_bytes(data: bytes, rng: Random) -> bytes:
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randint(0, len(data))
        end, other = at + rng.choice([1, 1, 2, 4, 16, 200]), rng.randint(0, len(data))
        token = rng.choice(TOKENS)
        data = rng.choice(
            [
                data[:at] + rng.randbytes(1) + data[at + 1 :],
                data[:at] + token + data[at + len(token) :],
                data[:at] + token + data[at:],
                data[:at] + data[other : other + end - at] + data[at:],
                data[:at] + data[end:],
                data[:at] if rng.random() < 0.3 else data[:at] + token + data[end:],
            ]
        )
    return data


def pumped(data: bytes, rng: Random) -> bytes:
    """A short stretch many times over, which finds deep recursion and regular expressions that backtrack."""
    at = rng.choice([match.start() for match in re.finditer(rb"\b|\W|\Z", data)])
    own = data[at : at + rng.choice([1, 2, 3, 6, 12, 30])]
    unit = rng.choice([own, own, own + rng.choice(TOKENS), b"".join(rng.choices(TOKENS, k=rng.randint(1, 2)))]) or b" "
    return data[:at] + unit * (PUMPED_BYTES // len(unit)) + rng.choice([b"", data[at:]])


def mutated_values(values: Any, rng: Random) -> Any:
    """Changes `values` in place too. Shallow entries are chosen as often as the many in a vocabulary."""
    root = [values]
    for _ in range(rng.choice([1, 1, 1, 2])):
        parent, key = _some_place(root, rng)
        if parent is not root and rng.random() < 0.15:
            del parent[key]
        elif isinstance(parent, dict) and rng.random() < 0.1:
            parent[rng.choice(["", "a", "text", "Role", *map(str, parent)])] = _copy(parent[key])
        elif isinstance(parent[key], torch.Tensor) and rng.random() < 0.7:
            parent[key] = rng.choice(list(_odd_tensors(parent[key])))
        else:
            other, its_key = _some_place(root, rng)
            parent[key] = _copy(rng.choice([other[its_key], [parent[key]], *rng.choices(VALUES, k=8)]))
    return root[0]


def _some_place(root: list[Any], rng: Random) -> tuple[Any, Any]:
    parent: Any = root
    key: Any = 0
    while isinstance(inner := parent[key], dict | list) and inner and rng.random() < (0.99 if parent is root else 0.85):
        keys = list(inner) if isinstance(inner, dict) else range(len(inner))
        weights = [4 if isinstance(inner[key], dict | list) else 1 for key in keys]
        parent, key = inner, rng.choices(keys, weights)[0]
    return parent, key


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(inner) for key, inner in value.items()}
    return [_copy(inner) for inner in value] if isinstance(value, list) else value


def _odd_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    yield from (tensor.to(dtype) for dtype in (torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn))
    yield from (tensor * math.nan, tensor.flatten()[:0], tensor.sum(), tensor[None], tensor.to("meta"))
    yield from (torch.zeros(1).expand(2**20, 2**20), tensor[None].to_sparse(), tensor.double())


def mutated_file(name: str, data: bytes, rng: Random) -> bytes:
    """Mostly within the file's structure, so that the damage gets past the outer parser."""
    choice = rng.random()
    if name.endswith(".gz") and choice < 0.3:
        return gzip.compress(mutated_file(name.removesuffix(".gz"), gzip.decompress(data), rng), mtime=0)
    if name.endswith(".ckpt") and choice < 0.9:
        torch.save(mutated_values(torch.load(io.BytesIO(data), weights_only=True), rng), file := io.BytesIO())
        return file.getvalue()
    if name.endswith(".safetensors") and choice < 0.7:
        end = 8 + int.from_bytes(data[:8], "little")
        header = mutated_file("header.json", data[8:end], rng)
        return len(header).to_bytes(8, "little") + header + data[end:]
    if name.endswith(".json") and choice < 0.8:
        with suppress(ValueError):
            return json.dumps(mutated_values(json.loads(data), rng)).encode()
    if name.endswith(".jsonl") and choice < 0.7:
        rows = mutated_values([json.loads(line) for line in data.splitlines()], rng)
        return "".join(json.dumps(row) + "\n" for row in (rows if isinstance(rows, list) else [rows])).encode()
    return pumped(data, rng) if rng.random() < 0.05 else mutated_bytes(data, rng)

"""Stands in for a library of kernels, and has kernel_server.c run each call on copies of the memory that it uses."""

import ctypes
import struct
import subprocess
from array import array
from pathlib import Path

import torch

from lmbook.infer.native import PAGE

THREADS = 3


class KernelDiedError(Exception):
    """The server ended, with what it or a sanitizer said."""


class Kernels:
    """`lmbook` calls this as it would a `ctypes.CDLL`. A word is a pointer if it is the address of some tensor."""

    def __init__(self, command, monkeypatch):
        self.ran, self.sizes, self.log = set(), {}, Path("server.log")
        with self.log.open("wb") as log:
            self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        data_ptr = torch.Tensor.data_ptr

        def noting_the_size(tensor):
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            if tensor.numel():
                self.sizes[data_ptr(tensor)] = (last + 1) * tensor.element_size()
            return data_ptr(tensor)

        monkeypatch.setattr(torch.Tensor, "data_ptr", noting_the_size)

    def close(self):
        self.server.communicate()

    def __getattr__(self, name):
        def kernel(*arguments):
            return getattr(type(self), f"_{name}", lambda _, *rest: self._call(name, rest))(self, *arguments)

        kernel.__name__ = name
        return kernel

    # These kernels also take memory that is no tensor's. `tables` are the pieces that hold further pointers.

    def _share_threads(self, library):
        path = ctypes.create_string_buffer(library.encode())
        self.sizes[ctypes.addressof(path)] = len(path)
        return self._call("share_threads", [ctypes.addressof(path)])

    def _decode(self, model, _, count, tokens, logits):
        tables = {ctypes.addressof(model): ctypes.sizeof(model), tokens: 32 * count}
        tables[ctypes.addressof(model.layers[0])] = model.depth * ctypes.sizeof(model.layers[0])
        self.sizes[logits] = 0
        for _, position, pages, slot in struct.iter_unpack("4q", ctypes.string_at(tokens, 32 * count)):
            tables[pages] = 8 * (position // PAGE + 1)
            self.sizes[logits] += 4 * model.head.weight.rows * (slot >= 0)
        return self._call("decode", [ctypes.addressof(model), THREADS, count, tokens, logits], tables)

    def _times_bytes(self, matrix, _, *rest):
        address = ctypes.addressof(matrix._obj)
        return self._call("times_bytes", [address, THREADS, *rest], {address: ctypes.sizeof(matrix._obj)})

    def _draw(self, logits, count, *rest):
        self.sizes[logits] = 4 * count
        return self._call("draw", [logits, count, *map(ctypes.c_double, rest)])

    def _call(self, name, arguments, tables=()):
        self.ran.add(name)
        floats = [each for each in arguments if isinstance(each, ctypes.c_float | ctypes.c_double)]
        words = [getattr(each, "value", each) or 0 for each in arguments if each not in floats]
        assert len(words) <= 24 and len(floats) <= 8
        registers = array("q", words).tobytes().ljust(192, b"\0") + b"".join(bytes(f).ljust(8, b"\0") for f in floats)
        buffers, addresses, links = [registers.ljust(256, b"\0")], [None], []
        for index, buffer in enumerate(buffers):  # which grows as pointers are found
            for place, word in enumerate(array("q", buffer) if index == 0 or addresses[index] in tables else ()):
                if word in tables or word in self.sizes:
                    if word not in addresses:
                        addresses.append(word)
                        buffers.append(ctypes.string_at(word, (tables if word in tables else self.sizes)[word]))
                    links += index, 8 * place, addresses.index(word)
        numbers = array("q", [len(buffers), len(links) // 3, *map(len, buffers), *links])
        self.server.stdin.write(b"".join([name.encode().ljust(48, b"\0"), numbers, *buffers]))
        self.server.stdin.flush()
        if not (result := self.server.stdout.read(8)):
            raise KernelDiedError(f"{name}: {self.log.read_text(encoding='utf-8')}")
        for address, before in zip(addresses, buffers, strict=True):
            after = self.server.stdout.read(len(before))
            if address and address not in tables and after != before:
                ctypes.memmove(address, after, len(after))
        return struct.unpack_from("i", result)[0]

"""Makes the less usual kinds of torch.save file."""

import pickle
import struct
import zipfile

import torch

# As Python 2 pickles under protocol 0: a quoted str, a long, and two instances of a classic class.
PYTHON_2_VALUES = (
    b"(dp0\nS'it\\'s\\n\\xc3\\xa9'\np1\nL-18446744073709551616L\ns"
    b"S'inst'\n(iargparse\nNamespace\n(dS'lr'\nF0.5\nsbs"
    b"S'obj'\n(cfractions\nFraction\nI1\nI3\nos."
)


class Counter:
    """Its pickle gives it its state through a function, not through BUILD."""

    def __init__(self, step=None):
        self.step = step

    def __reduce__(self):
        return Counter, (), [self.step], None, None, restore_counter


def restore_counter(counter, state):
    [counter.step] = state


def rezip(source, target, method=zipfile.ZIP_DEFLATED, comment=b""):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", method) as new:
        new.comment = comment
        for name in old.namelist():
            new.writestr(name, old.read(name))


def pre_zip_file(pickled, storages):
    """A pre-zip file around a pickle. `storages` has the float32 numbers under each key."""
    head = (torch.serialization.MAGIC_NUMBER, 1001, {"little_endian": True})
    parts = [*(pickle.dumps(one, 2) for one in head), pickled, pickle.dumps(list(storages), 2)]
    parts += [struct.pack(f"<q{len(one)}f", len(one), *one) for one in storages.values()]
    return b"".join(parts)


def python_2_file():
    """An OrderedDict as Python 2 pickled it, with a storage that is a view of another's end."""

    def pair(name, view, length):
        storage = b"(U\x07storagectorch\nFloatStorage\nU\x011U\x03cpuK\x04" + view + b"tQ"
        arguments = storage + b"K\x00K" + bytes([length]) + b"\x85K\x01\x85\x89N"
        return b"](U\x01" + name + b"ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"tRe"

    pairs = pair(b"a", b"N", 4) + pair(b"b", b"U\x012K\x01K\x03\x87", 3)
    pickled = b"\x80\x02ccollections\nOrderedDict\n](" + pairs + b"e\x85R."
    return pre_zip_file(pickled, {"1": [1, 2, 3, 4]})

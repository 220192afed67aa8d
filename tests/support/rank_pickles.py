"""Reads and edits the pickles in rank files without PyTorch, so a test needs no process group."""

import collections
import io
import pickle
import pickletools
import struct
import zipfile


class Made:
    """Stands for whatever a class or function of the pickle would have made."""

    def __new__(cls, *arguments):
        made = super().__new__(cls)
        made.arguments, made.state = arguments, {}
        return made

    def __setstate__(self, state):
        self.state = state


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if name == "OrderedDict":
            return collections.OrderedDict
        if name == "getattr":
            return lambda owner, inner: type(inner, (Made,), {})
        return type(name, (Made,), {})

    def persistent_load(self, storage):
        return storage


def pickle_name(archive):
    return next(name for name in archive.namelist() if name.endswith("/data.pkl"))


def read(file):
    with zipfile.ZipFile(file) as archive:
        return Unpickler(io.BytesIO(archive.read(pickle_name(archive)))).load()


def edit(file, change):
    """Gives the file the pickle that `change` makes of its bytes."""
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
        name = pickle_name(archive)
    changed = change(members[name])
    assert changed != members[name]
    with zipfile.ZipFile(file, "w") as archive:
        for member, data in (members | {name: changed}).items():
            archive.writestr(member, data)


def text(string):
    """A string as protocol 2 spells it."""
    return b"X" + struct.pack("<I", len(string)) + string.encode()


def spec_of(dtensor):
    return dtensor.arguments[3][1]["_spec"].state


def mesh_of(dtensor):
    return spec_of(dtensor)["mesh"].state


def placements_of(dtensor):
    return [(type(one).__name__, *one.state.values()) for one in spec_of(dtensor)["placements"]]


def devices_of(dtensor):
    """The arguments of the DTensor's own device, and the location of its shard's storage."""
    local = dtensor.arguments[3][1]["_local_tensor"]
    return dtensor.arguments[2][6].arguments, local.arguments[0][3]


def move_to_gpu(file, index):
    """Edits a file of DTensors as if a job on that GPU had saved it. Adam's step moves too."""

    def change(data):
        operations = list(pickletools.genops(data))
        ends = [position for _, _, position in operations[1:]] + [len(data)]
        memo, made, latest = {}, [], None
        recent = collections.deque([None, None], maxlen=2)  # The last two values that were pushed.
        for (opcode, argument, position), end in zip(operations, ends):
            piece = data[position:end]
            if opcode.name.endswith("BINPUT"):
                memo[argument] = latest
            else:
                latest = memo[argument] if opcode.name.endswith("BINGET") else argument
                if latest == "cpu":
                    is_location = str(recent[1]).isdigit()  # It follows its storage's key.
                    piece = text(f"cuda:{index}" if is_location else "cuda")
                elif opcode.name == "TUPLE1" and list(recent) == ["torch device", "cpu"]:
                    piece = b"K" + bytes([index]) + pickle.TUPLE2
                recent.append(latest)
            made.append(piece)
        return b"".join(made)

    edit(file, change)

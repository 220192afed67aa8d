"""Lets PyTorch's own DCP reader load from a bucket."""

import contextlib
import io
from pathlib import PurePosixPath

import s3
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem


class BucketFiles(FileSystem):
    def __init__(self, port):
        self.port = port

    @contextlib.contextmanager
    def create_stream(self, path, mode):
        yield io.BytesIO(s3.read(self.port, str(PurePosixPath(path))))


def load(state, port, key):
    reader = dcp.FileSystemReader(key)
    reader.fs = BucketFiles(port)
    dcp.load(state, storage_reader=reader, no_dist=True)
    return state

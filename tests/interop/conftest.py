"""Lets every supported Python unpickle the fixtures' indexes."""

import pathlib
import sys

# Python 3.13 wrote the fixtures' indexes, and older ones know this module by another name.
sys.modules.setdefault("pathlib._local", pathlib)

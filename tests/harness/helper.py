"""The program that a helper process runs: it calls the functions it is sent, and keeps their results."""

import ctypes
import gc
import io
import logging
import os
import pickle
import signal
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection

import crossdock
import numpy as np

from harness.memory import GIB, Buffer

PR_SET_PDEATHSIG = 1
PR_SET_PTRACER = 0x59616D61

BY_VALUE = (type(None), int, float, str, bytes, np.ndarray, np.generic, BaseException)

_objects = []
_endpoints = []
_buffers = []
_warnings = []


@dataclass(frozen=True)
class Reference:
    """Stands, in a reply, for an object that stays in the helper."""

    index: int
    kind: str


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, index):
        return _objects[index]


class _WarningCollector(logging.Handler):
    def emit(self, record):
        _warnings.append(record.getMessage())


def map_leaves(function, value):
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def _keep(value):
    if isinstance(value, BY_VALUE) and not (isinstance(value, np.ndarray) and value.base is not None):
        return value
    _objects.append(value)
    return Reference(len(_objects) - 1, type(value).__name__)


def _answer(request):
    try:
        function, args, kwargs = _Unpickler(io.BytesIO(request)).load()
        return map_leaves(_keep, function(*args, **kwargs)), None
    except SystemExit:
        raise
    except BaseException as error:
        return error, traceback.format_exc()


def call(function, /, *args, **kwargs):
    return function(*args, **kwargs)


def make_endpoint(name, environment, **options):
    os.environ.update(environment)
    _endpoints.append(crossdock.Endpoint(name, **options))
    return _endpoints[-1]


def make_buffer(*args):
    _buffers.append(Buffer(*args))
    return _buffers[-1]


def logged_warnings(endpoint):
    endpoint.stats()  # any call flushes the engine's log
    return _warnings


def reset():
    """Readies the process for another test. Returns the damage to any guard bytes."""
    damage = [found for buffer in _buffers if (found := buffer.damage())]
    for endpoint in _endpoints:
        endpoint.close()
    for kept in (_objects, _endpoints, _buffers, _warnings):
        kept.clear()
    for variable in [name for name in os.environ if name.startswith("CROSSDOCK_")]:
        del os.environ[variable]
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > GIB:
            torch.cuda.empty_cache()
    return damage


def main():
    request_fd, reply_fd, with_torch = map(int, sys.argv[1:])
    libc = ctypes.CDLL(None)
    # A frozen helper would never notice that the test run has gone.
    libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # Where Yama limits cross-memory calls to descendants, admit this run's other helpers.
    libc.prctl(PR_SET_PTRACER, ctypes.c_ulong(os.getppid()))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # NCCL lets two ranks share a GPU only from different hosts
    logging.getLogger("crossdock").addHandler(_WarningCollector(logging.WARNING))
    if with_torch:
        import torch

        torch.zeros(1, device="cuda")
    gc.freeze()  # keeps the collection in reset() from walking the imports each time

    requests, replies = Connection(request_fd, writable=False), Connection(reply_fd, readable=False)
    while True:
        try:
            request = requests.recv_bytes()
        except EOFError:
            return
        replies.send(_answer(request))

"""The program of a helper process. It calls the functions that a test sends, and keeps their results."""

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

# Results of these types are copied to the test. Any other result stays here, and the test gets a Reference.
BY_VALUE = (type(None), int, float, str, bytes, np.ndarray, np.generic, BaseException)

_objects = []
_endpoints = []
_buffers = []
_warnings = []


@dataclass(frozen=True)
class Reference:
    """Names an object that stays in the helper."""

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


def _store(value):
    # An array that views other memory stays here, so that the test can later see that memory change.
    if isinstance(value, BY_VALUE) and not (isinstance(value, np.ndarray) and value.base is not None):
        return value
    _objects.append(value)
    return Reference(len(_objects) - 1, type(value).__name__)


def _handle_request(request):
    try:
        function, args, kwargs = _Unpickler(io.BytesIO(request)).load()
        return map_leaves(_store, function(*args, **kwargs)), None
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
    endpoint.stats()  # Any call passes the engine's queued log records to Python.
    return _warnings


def reset():
    """Prepares the process for another test. Returns a description of each overwritten guard."""
    guard_damage = [found for buffer in _buffers if (found := buffer.guard_damage())]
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
    return guard_damage


def main():
    request_fd, reply_fd, with_torch = map(int, sys.argv[1:])
    libc = ctypes.CDLL(None)
    # The kernel must end the helper with the test run, because a frozen helper cannot notice by itself.
    libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # Yama may allow cross-memory calls only on descendants. Allow them from this run's other helpers too.
    libc.prctl(PR_SET_PTRACER, ctypes.c_ulong(os.getppid()))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # NCCL lets two ranks share a GPU only if their host ids differ.
    os.environ["NCCL_HOSTID"] = str(os.getpid())
    logging.getLogger("crossdock").addHandler(_WarningCollector(logging.WARNING))
    if with_torch:
        import torch

        torch.zeros(1, device="cuda")
    gc.freeze()  # The collection in reset() then skips everything that the imports made.

    requests, replies = Connection(request_fd, writable=False), Connection(reply_fd, readable=False)
    while True:
        try:
            request = requests.recv_bytes()
        except EOFError:
            return
        replies.send(_handle_request(request))

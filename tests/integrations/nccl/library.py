"""Loads a network plugin as NCCL does, through version 8 of its interface. This imports no crossdock."""

import ctypes
import enum
import os
from ctypes import CFUNCTYPE, c_char_p, c_float, c_int, c_size_t, c_uint64, c_ulong
from ctypes import c_void_p as pointer

HANDLE_BYTES = 128
MAX_REQUESTS = 32
HOST_MEMORY, CUDA_MEMORY = 1, 2
WARNING = 2


class Result(enum.IntEnum):
    SYSTEM_ERROR = 2
    INTERNAL_ERROR = 3
    INVALID_USAGE = 5
    REMOTE_ERROR = 6


class Failure(Exception):
    """A call's result, and the last warning that the plugin logged."""

    def __str__(self):
        return f"{self.args[0].name}: {self.args[1]}"


class Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("pciPath", c_char_p),
        ("guid", c_uint64),
        *((name, c_int) for name in ("ptrSupport", "regIsGlobal", "speed", "port")),
        ("latency", c_float),
        *((name, c_int) for name in ("maxComms", "maxRecvs", "netDeviceType", "netDeviceVersion")),
    )


def call_of(*arguments):
    return CFUNCTYPE(c_int, *arguments)


# The logger takes a format and its arguments. The plugin always passes one string.
Logger = CFUNCTYPE(None, c_int, c_ulong, c_char_p, c_int, c_char_p, c_char_p)


class Table(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("init", call_of(Logger)),
        ("devices", call_of(pointer)),
        ("getProperties", call_of(c_int, pointer)),
        ("listen", call_of(c_int, pointer, pointer)),
        ("connect", call_of(c_int, pointer, pointer, pointer)),
        ("accept", call_of(pointer, pointer, pointer)),
        ("regMr", call_of(pointer, pointer, c_size_t, c_int, pointer)),
        ("regMrDmaBuf", pointer),
        ("deregMr", call_of(pointer, pointer)),
        ("isend", call_of(pointer, pointer, c_int, c_int, pointer, pointer)),
        ("irecv", call_of(pointer, c_int, pointer, pointer, pointer, pointer, pointer)),
        ("iflush", call_of(pointer, c_int, pointer, pointer, pointer, pointer)),
        ("test", call_of(pointer, pointer, pointer)),
        ("closeSend", call_of(pointer)),
        ("closeRecv", call_of(pointer)),
        ("closeListen", call_of(pointer)),
        ("getDeviceMr", pointer),
        ("irecvConsumed", pointer),
    )


lines = []
warnings = []


@Logger
def log(level, _subsystems, _file, _line, form, text):
    (warnings if level == WARNING else lines).append((form % text).decode())


class Library:
    """Each method is one call of the plugin's. It returns what that call gives back, or raises Failure."""

    def __init__(self, path):
        self._library = ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)
        self.table = Table.in_dll(self._library, "ncclNetPlugin_v8")
        self.call("init", log)

    def unload(self):
        assert ctypes.CDLL(None).dlclose(pointer(self._library._handle)) == 0

    def call(self, name, *arguments):
        if result := getattr(self.table, name)(*arguments):
            raise Failure(Result(result), warnings[-1])

    def _made_by(self, name, *arguments, offload=False):
        made = pointer(1)  # NCCL does not always clear it.
        self.call(name, *arguments, ctypes.byref(made), *[ctypes.byref(pointer())] * offload)
        return made.value

    def devices(self):
        count = c_int()
        self.call("devices", ctypes.byref(count))
        return count.value

    def properties(self):
        filled = Properties.from_buffer_copy(b"\xff" * ctypes.sizeof(Properties))
        self.call("getProperties", 0, ctypes.byref(filled))
        return {name: getattr(filled, name) for name, _ in filled._fields_}

    def listen(self):
        """Returns the listener and its handle."""
        handle = ctypes.create_string_buffer(b"\xff" * 2 * HANDLE_BYTES, 2 * HANDLE_BYTES)
        listener = self._made_by("listen", 0, handle)
        assert handle.raw[HANDLE_BYTES:] == b"\xff" * HANDLE_BYTES
        return listener, handle.raw[:HANDLE_BYTES]

    def connect(self, handle):
        return self._made_by("connect", 0, ctypes.create_string_buffer(handle, HANDLE_BYTES), offload=True)

    def accept(self, listener):
        return self._made_by("accept", listener, offload=True)

    def register(self, comm, address, nbytes, kind=HOST_MEMORY):
        return self._made_by("regMr", comm, address, nbytes, kind)

    def send(self, comm, address, nbytes, registration):
        return self._made_by("isend", comm, address, nbytes, 0, registration)

    def receive(self, comm, address, room, registration, count=1):
        columns = pointer(address), c_int(room), c_int(0), pointer(registration)
        return self._made_by("irecv", comm, count, *map(ctypes.byref, columns))

    def test(self, request):
        """Returns the request's size, or None if it has not ended."""
        done, size = c_int(-1), c_int(-1)
        self.call("test", request, ctypes.byref(done), ctypes.byref(size))
        return size.value if done.value else None

"""What the Python layers share. Nothing here is public, and nothing here imports a layer above.

tensors    The one description of a tensor, and the checks that every layer applies to one.
copies     Copying a torch tensor's values. The only module here that imports torch.
storages   Keeping a torch storage in place while the engine uses it.
devices    Device names and CUDA streams.
arguments  Checks on integers, durations and names that callers pass.
address    Parsing HOST[:PORT].
text       Text from environment variables and from other processes.
messages   Typed msgpack messages between processes.
heartbeat  Learning that a peer has died, frozen or closed.
wakeup     Waking a thread that waits for notifications.
latch      A one-time flag that is safe under Ctrl-C.
fork       Noticing that an object has been inherited through fork().
aio        Awaiting and cancelling transfers under asyncio.
extras     The error for a missing optional dependency.

The extension looks some of these functions up by name: see bindings/python/runtime.cc.
"""

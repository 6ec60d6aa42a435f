"""The NCCL network plugin, under a driver that plays NCCL's part, and on a GPU under NCCL itself.

library     The plugin's table of calls, through ctypes.
driver      One rank, which calls the plugin as NCCL's proxy threads do.
job         Starts ranks in helper processes, and joins them.
torch_rank  One rank of real NCCL.
"""

"""Real processes, memory and networks for the tests. Start with `routes` and `cluster`.

routes     The table of routes, and the decorators that run a test once for each.
cluster    A test's endpoints, each in a helper process, and `grant`, which sets up a transfer between two.
process    Starting, calling, freezing and killing helper processes.
helper     The program that a helper process runs.
template   Processes that import the slow modules once, and fork helpers.
in_helper  Functions that several tests run inside a helper process.
memory     Buffers of every kind of memory, between guard bytes.
network    Network namespaces that act as hosts.
ecmp       Two hosts with several paths between them.
relay      A TCP relay that holds, slows or resets connections.
softroce   Faults in the network of the Soft-RoCE virtual machine.
tickets    Altered tickets and handshakes.
verbs_shim Routes whose Soft-RoCE devices impose one vendor's rules.
waiting    Timeouts and polling.
"""

"""The documented keys of the commands' `--json`. Scripts read them, so none may be removed."""

from typing import NamedTuple


class Report(NamedTuple):
    """Each field holds keys, separated by spaces."""

    keys: str
    lists: str  # The keys whose values are lists of rows.
    row_keys: str

    def missing_from(self, report):
        missing = set(self.keys.split()) - report.keys()
        for name in self.lists.split():
            missing |= {f"{name}.{key}" for key in self.row_keys.split() if key not in report[name][0]}
        return missing


CHECK = Report(
    "client server", "results", "transport device verdict detail bytes_per_second tests explanation"
)
BENCH = Report("peer", "results", "operation block_size blocks transport path seconds bytes_per_second")
BENCH_EP = Report(
    "device ranks proxy_commands_per_second",
    "results",
    "phase tokens nodes what seconds floor_seconds gloo_seconds between_ranks_bytes between_nodes_bytes "
    "between_nodes_messages one_way_trips buffer_bytes",
)
DEMO = Report(
    "text tokens expected matches prompt_tokens device mode transport path blocks nbytes seconds",
    "prefill decode",
    "name heads axes block_tokens blocks nbytes",
)

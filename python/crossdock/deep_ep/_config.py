"""DeepEP's `Config`, which tunes the calls of the normal mode."""

# A buffer ignores the sizes that it is given, but programs still expect a size hint above 0.
NOMINAL_BYTES = 2 << 20


class Config:
    """Only `num_sms` has any effect: it caps the SMs that a call's kernels take."""

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        self.num_sms = num_sms

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int, /) -> int:
        return NOMINAL_BYTES

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int, /) -> int:
        return NOMINAL_BYTES if num_ranks > 8 else 0

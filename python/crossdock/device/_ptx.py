"""Single instructions for Triton's kernels. Addresses and words are scalars of `tl.uint64`.

Triton has no way to give one thread of a program its own work, nor loads that order other accesses.
"""

import triton
import triton.language as tl


@triton.jit
def _run(code: tl.constexpr, constraints: tl.constexpr, arguments: tl.tuple) -> tl.tensor:
    return tl.inline_asm_elementwise(code, constraints, arguments, tl.uint64, is_pure=False, pack=1)


@triton.jit
def word(value: tl.tensor) -> tl.tensor:
    """Converts an integer or a pointer. A negative number becomes a large one, which every check refuses."""
    return tl.cast(value, tl.uint64)


@triton.jit
def now() -> tl.tensor:
    """Nanoseconds on the GPU's clock. Deadlines are on this clock."""
    return _run("mov.u64 $0, %globaltimer;", "=l", ())


@triton.jit
def is_leader() -> tl.tensor:
    """True for one thread of the program. What only that thread runs must have no barrier, so no tensor."""
    return _run("{ .reg .u32 t; mov.u32 t, %tid.x; cvt.u64.u32 $0, t; }", "=l", ()) == 0


@triton.jit
def all_agree(vote: tl.tensor) -> tl.tensor:
    """A barrier for the program's threads. Returns whether each of them passed true."""
    # Unlike `bar`, `barrier` lets the threads of a warp arrive apart, as they do after the leader's work.
    code: tl.constexpr = (
        "{ .reg .pred p; setp.ne.u64 p, $1, 0; barrier.red.and.pred p, 0, p; bar.warp.sync 0xffffffff; "
        "selp.u64 $0, 1, 0, p; }"
    )
    return _run(code, "=l,l", (word(vote),)) != 0


@triton.jit
def load(address: tl.tensor) -> tl.tensor:
    return _run("ld.relaxed.sys.global.u64 $0, [$1];", "=l,l", (address,))


@triton.jit
def load_constant(address: tl.tensor) -> tl.tensor:
    """Loads a word that doesn't change while the kernel uses it, and so may come from the SM's cache."""
    return _run("ld.global.u64 $0, [$1];", "=l,l", (address,))


@triton.jit
def load_acquire(address: tl.tensor) -> tl.tensor:
    return _run("ld.acquire.sys.global.u64 $0, [$1];", "=l,l", (address,))


@triton.jit
def store(address: tl.tensor, value: tl.tensor) -> None:
    _run("st.relaxed.sys.global.u64 [$1], $2; mov.u64 $0, 0;", "=l,l,l", (address, word(value)))


@triton.jit
def fetch_add(address: tl.tensor, value: tl.tensor) -> tl.tensor:
    return _run("atom.relaxed.sys.global.add.u64 $0, [$1], $2;", "=l,l,l", (address, word(value)))


@triton.jit
def exchange(address: tl.tensor, value: tl.tensor) -> tl.tensor:
    return _run("atom.relaxed.sys.global.exch.b64 $0, [$1], $2;", "=l,l,l", (address, word(value)))


@triton.jit
def release_fence() -> None:
    _run("fence.acq_rel.sys; mov.u64 $0, 0;", "=l", ())


@triton.jit
def gpu_fence() -> None:
    """Also orders an earlier store before a later load."""
    _run("fence.sc.gpu; mov.u64 $0, 0;", "=l", ())

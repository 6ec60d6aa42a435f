#include "engine/os/copy.h"

#include <algorithm>
#include <cstring>

#include "engine/os/cursor.h"
#include "engine/os/system.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace crossdock::os {
namespace {

/// Calls `move` for each stretch that is contiguous on both sides. Its last argument is the source of the next stretch,
/// for a software prefetch, since the hardware can't predict that address.
template <class Move>
void for_each_piece(const Layout& from, const Layout& to, const Move& move) {
  Cursor source(from);
  for (Cursor target(to); !target.ended();) {
    const std::uint64_t length = std::min(source.left(), target.left());
    const char* origin = pointer(source.address());
    char* destination = pointer(target.address());
    source.advance(length);
    target.advance(length);
    move(destination, origin, length, source.ended() ? origin : pointer(source.address()));
  }
}

#ifdef __x86_64__
constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kLookAhead = 2048;
constexpr std::size_t kPrefetchDistance = 4096;
constexpr std::size_t kMinStreamingBytes = 512;
constexpr int kPrefetchToL2 = 2;

__attribute__((target("avx2"))) void stream_line(char* to, const char* from) {
  const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + 32));
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to + 32), high);
}

__attribute__((target("avx2"))) void stream(char* to, const char* from, std::size_t length, const char* upcoming) {
  if (length < kMinStreamingBytes) {
    std::memmove(to, from, length);
    return;
  }
  const std::size_t head = -address_of(to) % kCacheLine;
  if (head > 0) std::memmove(to, from, head);
  std::size_t at = head;
  for (; at + kCacheLine <= length; at += kCacheLine) {
    const std::size_t ahead = at + kLookAhead;
    __builtin_prefetch(pointer(ahead < length ? address_of(from) + ahead : address_of(upcoming) + ahead - length));
    stream_line(to + at, from + at);
  }
  if (at < length) std::memmove(to + at, from + at, length - at);
}

/// Copies whole groups of `kLines` cache lines from offset `at` on, and returns the offset at which it stopped.
///
/// The loop is unrolled for the hardware prefetcher, which learns a stride for each load instruction. Unrolled, each
/// load steps from run to run. In a plain loop it would step by one line, and the prefetcher would fetch the gaps too.
template <std::uint64_t kLines>
__attribute__((target("avx2"))) std::uint64_t stream_lines(char* to, const char* from, std::uint64_t upcoming,
                                                           std::uint64_t at, std::uint64_t length) {
  while (length - at >= kLines * kCacheLine) {
#pragma GCC unroll 8
    for (std::uint64_t line = 0; line < kLines; ++line, at += kCacheLine) {
      __builtin_prefetch(pointer(upcoming + at), 0, kPrefetchToL2);
      stream_line(to + at, from + at);
    }
  }
  return at;
}

/// Copies runs so short that prefetching only the next run is too late. A second cursor prefetches further ahead.
__attribute__((target("avx2"))) void stream_short_runs(const Layout& from, const Layout& to) {
  Cursor source(from);
  Cursor prefetcher(from, kPrefetchDistance);
  for (Cursor target(to); !target.ended();) {
    std::uint64_t length = std::min(source.left(), target.left());
    const char* origin = pointer(source.address());
    char* destination = pointer(target.address());
    const std::uint64_t upcoming = prefetcher.ended() ? source.address() : prefetcher.address();
    const std::uint64_t head = -target.address() % kCacheLine;
    if (head == 0 && (length >= kMinStreamingBytes || length % kCacheLine == 0)) {
      if (!prefetcher.ended()) length = std::min(length, prefetcher.left() + kCacheLine - 1);
      std::uint64_t at = stream_lines<8>(destination, origin, upcoming, 0, length);
      at = stream_lines<4>(destination, origin, upcoming, at, length);
      length = stream_lines<1>(destination, origin, upcoming, at, length);
    } else {
      if (length >= kMinStreamingBytes) length = head;
      for (std::uint64_t at = 0; at < length; at += kCacheLine) {
        __builtin_prefetch(pointer(upcoming + at), 0, kPrefetchToL2);
      }
      std::memmove(destination, origin, length);
    }
    source.advance(length);
    target.advance(length);
    while (length > 0 && !prefetcher.ended()) {  // The loop ends, because no run is empty.
      const std::uint64_t step = std::min(length, prefetcher.left());
      prefetcher.advance(step);
      length -= step;
    }
  }
}
#endif

}  // namespace

void copy(const Layout& from, const Layout& to, [[maybe_unused]] bool streaming) {
#ifdef __x86_64__
  if (streaming && __builtin_cpu_supports("avx2")) {
    // Blocks of 4 KiB go a quarter faster as short runs on an EPYC, and a fifth slower on a Xeon.
    const std::uint64_t shortest_long_run = __builtin_cpu_is("amd") ? 8192 : 2048;
    const bool short_runs = from.nbytes() < shortest_long_run * std::max(from.runs(), to.runs());
    short_runs ? stream_short_runs(from, to) : for_each_piece(from, to, stream);
    _mm_sfence();
    return;
  }
#endif
  for_each_piece(from, to, [](char* destination, const char* origin, std::size_t length, const char* upcoming) {
    __builtin_prefetch(upcoming);
    std::memmove(destination, origin, length);
  });
}

std::size_t list_runs(Cursor cursor, std::span<iovec> entries) {
  std::size_t used = 0;
  for (; !cursor.ended(); cursor.advance(cursor.left())) {
    if (used > 0 && address_of(entries[used - 1].iov_base) + entries[used - 1].iov_len == cursor.address()) {
      entries[used - 1].iov_len += cursor.left();
    } else if (used < entries.size()) {
      entries[used++] = {pointer(cursor.address()), cursor.left()};
    } else {
      break;
    }
  }
  return used;
}

}  // namespace crossdock::os

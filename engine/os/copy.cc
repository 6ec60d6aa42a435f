#include "engine/os/copy.h"

#include <algorithm>
#include <cstring>

#include "engine/os/system.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace crossdock::os {
namespace {

/// `upcoming` is the source of the next run: nothing else can tell the processor where that is.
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
constexpr std::size_t kLine = 64;
constexpr std::size_t kLookAhead = 2048;
constexpr std::size_t kWorthStreaming = 512;

__attribute__((target("avx2"))) void stream(char* to, const char* from, std::size_t length, const char* upcoming) {
  if (length < kWorthStreaming) {
    std::memmove(to, from, length);
    return;
  }
  const std::size_t head = -address_of(to) % kLine;
  if (head > 0) std::memmove(to, from, head);
  std::size_t at = head;
  for (; at + kLine <= length; at += kLine) {
    const std::size_t ahead = at + kLookAhead;
    __builtin_prefetch(pointer(ahead < length ? address_of(from) + ahead : address_of(upcoming) + ahead - length));
    const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at));
    const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at + 32));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at), low);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at + 32), high);
  }
  if (at < length) std::memmove(to + at, from + at, length - at);
}
#endif

}  // namespace

void copy(const Layout& from, const Layout& to, [[maybe_unused]] bool streaming) {
#ifdef __x86_64__
  if (streaming && __builtin_cpu_supports("avx2")) {
    for_each_piece(from, to, stream);
    _mm_sfence();
    return;
  }
#endif
  for_each_piece(from, to, [](char* destination, const char* origin, std::size_t length, const char* upcoming) {
    __builtin_prefetch(upcoming);
    std::memmove(destination, origin, length);
  });
}

std::size_t list_runs(Cursor cursor, std::span<iovec> room) {
  std::size_t used = 0;
  for (; !cursor.ended(); cursor.advance(cursor.left())) {
    if (used > 0 && address_of(room[used - 1].iov_base) + room[used - 1].iov_len == cursor.address()) {
      room[used - 1].iov_len += cursor.left();
    } else if (used < room.size()) {
      room[used++] = {pointer(cursor.address()), cursor.left()};
    } else {
      break;
    }
  }
  return used;
}

}  // namespace crossdock::os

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

__attribute__((target("avx2"))) void stream_line(char* to, const char* from) {
  const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + 32));
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to + 32), high);
}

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
    stream_line(to + at, from + at);
  }
  if (at < length) std::memmove(to + at, from + at, length - at);
}

/// For runs so short that the next alone is not far enough ahead: a second cursor leads the way through the source.
__attribute__((target("avx2"))) void stream_short_runs(const Layout& from, const Layout& to) {
  Cursor source(from);
  Cursor scout(from, 2 * kLookAhead);
  for (Cursor target(to); !target.ended();) {
    const std::uint64_t length = std::min({source.left(), target.left(), scout.ended() ? kLookAhead : scout.left()});
    const char* origin = pointer(source.address());
    const char* upcoming = scout.ended() ? origin : pointer(scout.address());
    char* destination = pointer(target.address());
    const bool whole_lines = (target.address() | length) % kLine == 0;
    for (std::size_t at = 0; at < length; at += kLine) {
      __builtin_prefetch(upcoming + at, 0, 2);
      if (whole_lines) stream_line(destination + at, origin + at);
    }
    if (!whole_lines) std::memmove(destination, origin, length);
    source.advance(length);
    target.advance(length);
    if (!scout.ended()) scout.advance(length);
  }
}
#endif

}  // namespace

void copy(const Layout& from, const Layout& to, [[maybe_unused]] bool streaming) {
#ifdef __x86_64__
  if (streaming && __builtin_cpu_supports("avx2")) {
    const bool short_runs = from.nbytes() < kLookAhead * std::max(from.runs(), to.runs());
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

#include "engine/compression/frame.h"

#include <algorithm>
#include <cstring>

#include "engine/compression/block.h"
#include "engine/os/cursor.h"
#include "engine/os/system.h"

namespace crossdock::compression {
namespace {

// If none of this many blocks at a slice's start has shrunk, the slice is taken to hold no floating-point values.
constexpr std::uint32_t kBlocksToGiveUp = 8;

BlockEntry entry_at(const char* index, std::uint64_t number) {
  BlockEntry entry{};
  std::memcpy(&entry, index + number * sizeof entry, sizeof entry);
  return entry;
}

std::uint64_t end_of_blocks(const char* index, std::uint64_t nbytes) {
  std::uint64_t total = index_bytes(nbytes);
  for (std::uint64_t number = 0; number < blocks_in(nbytes); ++number) total += entry_at(index, number).nbytes();
  return total;
}

// Encryption does not hide a frame's length, and the exact length would be a fingerprint of the values.
std::uint64_t padded(std::uint64_t used, std::uint64_t nbytes) {
  const std::uint64_t step = std::max<std::uint64_t>(nbytes / 32, 1);
  return (used + step - 1) / step * step;
}

bool is_valid(const HalfCode& code) {
  if (code.bits == kPlainBits) return code.escapes == 0;
  return code.bits > 0 && code.nbytes() < kBlockBytes / 2;
}

// This is not inlined, because GCC emits a slow string instruction for a memcpy whose length it knows to be short.
[[gnu::noinline]] void copy_run(char* to, const char* from, std::size_t length) { std::memcpy(to, from, length); }

/// Calls `copy(address, offset in the block, length)` for each run of the cursor's next block. Returns the block's
/// length.
template <class Copy>
std::uint64_t for_runs_of_block(Cursor& cursor, const Copy& copy) {
  std::uint64_t done = 0;
  while (done < kBlockBytes && !cursor.ended()) {
    const std::uint64_t length = std::min(cursor.left(), kBlockBytes - done);
    copy(os::pointer(cursor.address()), done, length);
    cursor.advance(length);
    done += length;
  }
  return done;
}

/// Says what to prefetch during each block of a slice, in turn.
class LookAhead {
 public:
  explicit LookAhead(const Layout& values) : values_(values, kBytesAhead) {}

  /// `body` is where this block lies in its frame. A CPU writes the blocks in order, so the later ones most likely
  /// follow.
  Prefetcher next(const char* body) {
    // An empty range is still prefetched at its address, which costs a page walk each time if that is not mapped.
    if (values_.ended()) return {{os::address_of(this)}, {os::address_of(this)}};
    const Prefetcher::Range first_run{values_.address(), values_.left()};
    for_runs_of_block(values_, [](const char* /*run*/, std::uint64_t /*at*/, std::uint64_t /*length*/) {});
    return {first_run, {os::address_of(body) + kBytesAhead, kBlockBytes}};
  }

 private:
  // With a single block, the last lines of each would still be on their way when they are needed.
  static constexpr std::uint64_t kBytesAhead = std::uint64_t{2} * kBlockBytes;

  Cursor values_;
};

}  // namespace

std::uint64_t compress(const Layout& from, std::span<char> frame) {
  const std::uint64_t first_offset = index_bytes(from.nbytes());
  std::uint64_t used = first_offset;
  alignas(64) BlockWords words;
  char* const bytes = reinterpret_cast<char*>(words.data());
  std::array<char, kBlockBytes> last_body;
  Cursor cursor(from);
  LookAhead look_ahead(from);
  for (std::uint32_t number = 0; !cursor.ended(); ++number) {
    const std::uint64_t filled = for_runs_of_block(
        cursor, [&](const char* run, std::uint64_t at, std::uint64_t length) { copy_run(bytes + at, run, length); });
    if (filled < kBlockBytes) std::memset(bytes + filled, 0, kBlockBytes - filled);

    const bool surely_fits = used + kBlockBytes <= frame.size();
    BlockEntry entry = encode_block(words, number, surely_fits ? frame.data() + used : last_body.data(),
                                    look_ahead.next(frame.data() + used));
    if (used + entry.nbytes() > frame.size()) return 0;
    if (!surely_fits) std::memcpy(frame.data() + used, last_body.data(), entry.nbytes());
    entry.offset = static_cast<std::uint32_t>(used);
    std::memcpy(frame.data() + number * sizeof entry, &entry, sizeof entry);
    used += entry.nbytes();
    if (number + 1 == kBlocksToGiveUp && used == first_offset + std::uint64_t{kBlocksToGiveUp} * kBlockBytes) return 0;
  }
  return pad(frame, from.nbytes());
}

std::uint64_t pad(std::span<char> frame, std::uint64_t nbytes) {
  const std::uint64_t used = end_of_blocks(frame.data(), nbytes);
  const std::uint64_t length = padded(used, nbytes);
  if (length > frame.size()) return 0;
  std::memset(frame.data() + used, 0, length - used);
  return length;
}

bool has_valid_index(std::string_view frame, std::uint64_t nbytes) {
  if (frame.size() < index_bytes(nbytes)) return false;
  for (std::uint64_t number = 0; number < blocks_in(nbytes); ++number) {
    const BlockEntry entry = entry_at(frame.data(), number);
    if (!is_valid(entry.halves[0]) || !is_valid(entry.halves[1]) || entry.offset % kAlignment != 0 ||
        entry.offset < index_bytes(nbytes) || std::uint64_t{entry.offset} + entry.nbytes() > frame.size()) {
      return false;
    }
  }
  const std::uint64_t used = end_of_blocks(frame.data(), nbytes);
  return padded(used, nbytes) == frame.size() &&
         std::ranges::count(frame.substr(used), '\0') == std::ssize(frame.substr(used));
}

bool decompress(std::string_view frame, const Layout& to) {
  if (!has_valid_index(frame, to.nbytes())) return false;
  alignas(64) BlockWords words;
  const char* const bytes = reinterpret_cast<const char*>(words.data());
  Cursor cursor(to);
  LookAhead look_ahead(to);
  for (std::uint32_t number = 0; !cursor.ended(); ++number) {
    const BlockEntry entry = entry_at(frame.data(), number);
    const char* const body = frame.data() + entry.offset;
    if (!decode_block(entry, number, body, words, look_ahead.next(body))) return false;
    for_runs_of_block(cursor,
                      [&](char* run, std::uint64_t at, std::uint64_t length) { copy_run(run, bytes + at, length); });
  }
  return true;
}

}  // namespace crossdock::compression

#include "engine/core/wire.h"

#include <algorithm>
#include <limits>

#include "crossdock/limits.h"
#include "engine/core/words.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kLargest = std::uint64_t{1} << 62;

std::string_view bytes_of(const std::uint64_t* words, std::size_t count) {
  return {reinterpret_cast<const char*>(words), count * sizeof *words};
}

std::uint64_t bounded_product(std::uint64_t a, std::uint64_t b) {
  std::uint64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product > kLargest) throw Malformed("a layout is too large");
  return product;
}

}  // namespace

Writer& Writer::pattern(const Pattern& value) {
  put(value.tag).count(value.count).put(value.base).put(value.marks ? 0 : value.size).put(value.stride);
  if (value.ids) raw(bytes_of(value.ids, value.count));
  if (value.marks) raw(bytes_of(value.marks, value.count + 1));
  return *this;
}

Pattern Reader::pattern() {
  Pattern value;
  value.tag = get<std::uint32_t>();
  value.count = count(limits::kSegments);
  value.base = get<std::uint64_t>();
  value.size = get<std::uint64_t>();
  value.stride = get<std::uint64_t>();
  const bool marked = value.size == 0;
  if (value.count == 0 || (value.count == 1 && marked)) throw Malformed("a layout is empty");
  bounded_product(value.count, value.size);

  if (value.count > 1) {
    const std::size_t words = marked ? 2 * value.count + 1 : value.count;
    const std::string_view source = raw(words * sizeof(std::uint64_t));
    const auto storage = allocate_words(words);
    std::memcpy(storage.get(), source.data(), source.size());
    value.ids = storage.get();
    value.marks = marked ? storage.get() + value.count : nullptr;
    value.storage = storage;
  }
  value.low = std::numeric_limits<std::uint64_t>::max();
  for (std::uint64_t index = 0; index < value.count; ++index) {
    if (marked && (value.marks[index + 1] <= value.marks[index] || value.marks[index + 1] > kLargest)) {
      throw Malformed("a segment has a bad length");
    }
    // The base alone may be "negative"; the address of each run may not.
    const std::uint64_t address = value.address(index);
    if (address > kLargest) throw Malformed("an offset is too large");
    value.low = std::min(value.low, address);
    value.high = std::max(value.high, address + value.length(index));
  }
  return value;
}

}  // namespace crossdock

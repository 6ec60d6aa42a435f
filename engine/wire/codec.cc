#include "engine/wire/codec.h"

#include <algorithm>
#include <array>
#include <limits>

#include "crossdock/limits.h"
#include "engine/memory/id_pool.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kMaxOffset = std::uint64_t{1} << 62;

std::string_view bytes_of(const std::uint64_t* words, std::size_t count) {
  return {reinterpret_cast<const char*>(words), count * sizeof *words};
}

std::uint64_t bounded_product(std::uint64_t a, std::uint64_t b) {
  std::uint64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxOffset) throw Malformed("a layout is too large");
  return product;
}

// Sets the pattern's cells, and returns how far a block's last run starts after its first.
std::uint64_t measure_grid(Pattern& pattern, std::span<const std::uint64_t> axes) {
  std::uint64_t reach = 0;
  std::uint64_t cells = 1;
  for (std::size_t index = 0; index < axes.size(); index += 2) {
    const std::uint64_t count = axes[index];
    cells = bounded_product(cells, count);
    if (count < 2 || cells > limits::kGridPoints) throw Malformed("an axis has a bad count");
    reach += bounded_product(count - 1, axes[index + 1]);
    if (reach > kMaxOffset) throw Malformed("a layout is too large");
  }
  if (pattern.skipped >= cells) throw Malformed("a layout skips a whole block");
  pattern.cells = static_cast<std::uint32_t>(cells);
  return reach;
}

CROSSDOCK_VECTORISED std::pair<std::uint64_t, std::uint64_t> id_range(std::span<const std::uint64_t> ids) {
  std::uint64_t least = std::numeric_limits<std::uint64_t>::max();
  std::uint64_t most = 0;
  for (const std::uint64_t id : ids) {
    least = id < least ? id : least;
    most = id > most ? id : most;
  }
  return {least, most};
}

}  // namespace

Writer& Writer::pattern(const Pattern& value) {
  put(value.tag).count(value.count).put(value.base).put(value.marks ? 0 : value.size).put(value.stride);
  put(static_cast<std::uint8_t>(value.depth));
  if (value.depth > 0) put(value.skipped).raw(bytes_of(value.axes, std::size_t{2} * value.depth));
  if (value.ids) raw(bytes_of(value.ids, value.blocks()));
  if (value.marks) raw(bytes_of(value.marks, value.count + 1));
  return *this;
}

Pattern Reader::pattern() {
  Pattern value;
  value.tag = get<std::uint32_t>();
  value.count = count(limits::kGridPoints);
  value.base = get<std::uint64_t>();
  value.size = get<std::uint64_t>();
  value.stride = get<std::uint64_t>();
  const bool has_marks = value.size == 0;
  if (value.count == 0 || (value.count == 1 && has_marks)) throw Malformed("a layout is empty");
  bounded_product(value.count, value.size);

  value.depth = get<std::uint8_t>();
  if (value.depth > (has_marks || value.count == 1 ? 0 : limits::kAxes)) throw Malformed("a layout has too many axes");
  if (value.depth > 0) value.skipped = get<std::uint32_t>();
  std::array<std::uint64_t, 2 * limits::kAxes> axes{};
  const std::size_t axis_words = std::size_t{2} * value.depth;
  std::ranges::generate_n(axes.begin(), std::ptrdiff_t(axis_words), [this] { return get<std::uint64_t>(); });
  const std::uint64_t reach = measure_grid(value, std::span(axes).first(axis_words));
  if (value.blocks() > limits::kSegments) throw Malformed("a count is too large");

  if (value.count > 1) {
    const std::size_t words = has_marks ? 2 * value.count + 1 : value.blocks();
    const std::string_view source = raw(words * sizeof(std::uint64_t));
    const auto storage = allocate_ids(words + axis_words);
    std::memcpy(storage.get(), source.data(), source.size());
    std::copy_n(axes.begin(), axis_words, storage.get() + words);
    value.ids = storage.get();
    value.axes = storage.get() + words;
    value.marks = has_marks ? storage.get() + value.count : nullptr;
    value.storage = storage;
  }
  value.low = std::numeric_limits<std::uint64_t>::max();
  const auto add_block = [&](std::uint64_t id, std::uint64_t length) {
    // The base alone may be "negative", but the address of a block may not.
    const std::uint64_t address = value.base + id * value.stride;
    if (address > kMaxOffset) throw Malformed("an offset is too large");
    value.low = std::min(value.low, address);
    value.high = std::max(value.high, address + reach + length);
  };
  if (!value.ids) {
    add_block(0, value.size);
  } else if (has_marks) {
    for (std::uint64_t index = 0; index < value.count; ++index) {
      if (value.marks[index + 1] <= value.marks[index] || value.marks[index + 1] > kMaxOffset) {
        throw Malformed("a segment has a bad length");
      }
      add_block(value.ids[index], value.length(index));
    }
  } else {
    // The two outermost blocks bound the others, so long as the addresses between them don't wrap.
    const auto [least, most] = id_range({value.ids, value.blocks()});
    bounded_product(most - least, value.stride);
    add_block(least, value.size);
    add_block(most, value.size);
  }
  return value;
}

}  // namespace crossdock

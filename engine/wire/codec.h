#pragma once

// Writes and reads the fields of every message and ticket.

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "crossdock/error.h"
#include "crossdock/layout.h"

namespace crossdock {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

/// The error for bytes from a peer that break the protocol.
class Malformed : public Error {
 public:
  explicit Malformed(const std::string& what) : Error(Fault::failed, "malformed message: " + what) {}
};

/// A type that can be sent as its own bytes. It must have no padding, which could leak the contents of memory.
template <class T>
concept Plain = std::has_unique_object_representations_v<T> && !std::is_pointer_v<T> && !std::is_same_v<T, bool>;

/// Appends fields to a message.
class Writer {
 public:
  template <Plain T>
  Writer& put(const T& value) {
    return raw({reinterpret_cast<const char*>(&value), sizeof value});
  }
  Writer& flag(bool value) { return put<std::uint8_t>(value ? 1 : 0); }
  Writer& count(std::size_t value) { return put(static_cast<std::uint32_t>(value)); }
  Writer& text(std::string_view value) { return count(value.size()).raw(value); }
  Writer& raw(std::string_view value) {
    bytes_ += value;
    return *this;
  }
  Writer& pattern(const Pattern& value);

  void reserve(std::size_t size) { bytes_.reserve(size); }
  const std::string& bytes() const { return bytes_; }
  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// Takes fields from a message that a peer sent. Every method throws Malformed rather than read past the end.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <Plain T>
  T get() {
    T value{};
    std::memcpy(&value, raw(sizeof value).data(), sizeof value);
    return value;
  }
  /// Reads an enumeration whose valid values run from `first` to `last`.
  template <class Enum>
  Enum choice(Enum first, Enum last) {
    const auto value = get<Enum>();
    if (value < first || value > last) throw Malformed("an unknown code");
    return value;
  }
  bool flag() { return get<std::uint8_t>() != 0; }
  std::uint32_t count(std::size_t limit) {
    const auto value = get<std::uint32_t>();
    if (value > limit) throw Malformed("a count is too large");
    return value;
  }
  std::string_view text(std::size_t limit) { return raw(count(limit)); }
  std::string_view raw(std::size_t size) {
    if (size > rest_.size()) throw Malformed("it ends early");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }
  std::string_view rest() { return raw(rest_.size()); }
  /// Throws Malformed if bytes are left over.
  void finish() const {
    if (!rest_.empty()) throw Malformed("it has bytes left over");
  }
  /// The pattern's `low` and `high` are computed here, and not trusted. No arithmetic on the result can wrap.
  Pattern pattern();

 private:
  std::string_view rest_;
};

}  // namespace crossdock

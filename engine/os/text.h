#pragma once

// Formats the text of messages. {fmt} ignores the program's locale, so every process makes the same text.

// GCC 12 sees an overflow that can't happen where it inlines {fmt} 9's parser into `group_digits`.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wstringop-overflow"
#endif
#include <fmt/format.h>
#include <fmt/ranges.h>
#pragma GCC diagnostic pop

#include <chrono>
#include <string>
#include <string_view>

namespace crossdock {

/// Formats 1234567 as "1,234,567".
using fmt::group_digits;

inline std::string in_seconds(std::chrono::nanoseconds time) {
  return fmt::format("{:g} s", std::chrono::duration<double>(time).count());
}

/// Escapes the control characters in text from a user or a peer, so that it is safe in a log line or a terminal.
inline std::string printable(std::string_view text) {
  std::string out;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code >= 0x20 && code != 0x7f) {
      out += letter;
    } else {
      out += fmt::format("\\x{:02x}", code);
    }
  }
  return out;
}

}  // namespace crossdock

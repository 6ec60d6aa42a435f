#pragma once

#include <chrono>
#include <cstdint>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>

namespace crossdock {

/// The same text in every process, whatever locale the program has set.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <class Range>
std::string joined(const Range& items, std::string_view separator) {
  std::string out;
  for (const auto& item : items) out.append(out.empty() ? "" : separator).append(item);
  return out;
}

/// 1234567 as "1,234,567".
inline std::string grouped(std::uint64_t number) {
  std::string digits = std::to_string(number);
  for (std::size_t at = digits.size(); at > 3;) digits.insert(at -= 3, 1, ',');
  return digits;
}

inline std::string in_seconds(std::chrono::nanoseconds time) {
  return cat(std::chrono::duration<double>(time).count(), " s");
}

/// Text from a user or a peer, made safe for a log line or a terminal.
inline std::string printable(std::string_view text) {
  static constexpr std::string_view kHex = "0123456789abcdef";
  std::string out;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code >= 0x20 && code != 0x7f) {
      out += letter;
    } else {
      out += {'\\', 'x', kHex[code >> 4], kHex[code & 15]};
    }
  }
  return out;
}

}  // namespace crossdock

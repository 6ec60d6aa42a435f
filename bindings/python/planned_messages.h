#pragma once

// What the two kinds of exchange share. Python encodes each message once, with blanks that native code fills in.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace crossdock::python {

/// How msgpack ends a data message whose number is blank, which means that it has all bits set.
inline constexpr std::string_view kBlankNumber = "\xa6number\xcf\xff\xff\xff\xff\xff\xff\xff\xff";

inline void fill_in_number(std::string& message, std::uint64_t number) {
  for (std::size_t byte = 1; byte <= sizeof number; ++byte, number >>= 8U) {
    message[message.size() - byte] = static_cast<char>(number);
  }
}

/// For each rank, how many data messages have been sent to it, and taken from it. Python counts here too.
struct MessageCounts {
  bool has_rank(std::size_t rank) const { return rank < sent.size() && rank < received.size(); }

  std::span<std::uint64_t> sent, received;
};

}  // namespace crossdock::python

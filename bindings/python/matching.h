#pragma once

// What happens where whole tensors meet in a transfer.

#include <span>
#include <string>
#include <string_view>

#include "bindings/python/descriptions.h"
#include "crossdock/span.h"

namespace crossdock::python {

/// Whether the two sides' bytes can be copied as they lie, with no further look.
inline bool plainly_match(std::string_view here, std::string_view there) {
  return here.empty() || there.empty() || here == there || differ_only_in_flatness(here, there);
}

/// The local side of a transfer, or of one name in it, and the remote side's description.
struct Meeting {
  std::span<Span> parts;  ///< Each tensor that `here` describes is one of them.
  std::string_view here;
  std::string_view there;
  const RemoteSpan& remote;
  const std::string* name = nullptr;
};

/// Throws ValueError if the dtypes or shapes differ. Where only the strides do, replaces the local part with a span
/// that walks it in the remote tensor's storage order. The two sides must have the same length.
void match_tensors(const Meeting& meeting);

}  // namespace crossdock::python

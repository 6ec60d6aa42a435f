#pragma once

// Checks that the tensors on the two sides of a transfer have the same dtypes and shapes.

#include <span>
#include <string>
#include <string_view>

#include "bindings/python/descriptions.h"
#include "crossdock/span.h"

namespace crossdock::python {

/// Returns true if the descriptions show, without being parsed, that the bytes can be copied in storage order.
inline bool match_trivially(std::string_view here, std::string_view there) {
  return here.empty() || there.empty() || here == there || differ_only_in_flatness(here, there);
}

/// The two sides of a transfer, or of one named span in a transfer.
struct SpanPair {
  std::span<Span> parts;   ///< The local spans. Each tensor that `here` describes is one whole part.
  std::string_view here;   ///< The local description.
  std::string_view there;  ///< The remote description.
  const RemoteSpan& remote;
  const std::string* name = nullptr;
};

/// Throws ValueError if the dtypes or shapes differ. If only the strides differ, replaces the local part with a span
/// that lists its items in the remote tensor's storage order. The two sides must have the same length.
void match_tensors(const SpanPair& spans);

}  // namespace crossdock::python

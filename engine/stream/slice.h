#pragma once

#include <memory>

#include "engine/transport/sub_transfer.h"

namespace crossdock {

/// The part of a sub-transfer that one request carries. It lies within one ticket, and one kind of the owner's memory.
struct Slice {
  std::shared_ptr<const SubTransfer> sub_transfer;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  bool compressible = false;  ///< The slice travels compressed if it shrinks.
};

/// How a slice has ended.
struct SliceOutcome {
  SliceStatus status = SliceStatus::done;
  std::uint64_t saved_bytes = 0;  ///< By compression.
};

}  // namespace crossdock

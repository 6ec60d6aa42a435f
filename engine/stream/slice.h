#pragma once

#include <memory>

#include "engine/transport/sub_transfer.h"

namespace crossdock {

/// The part of a sub-transfer that one request carries. It lies within one ticket, and one kind of the owner's memory.
struct Slice {
  std::shared_ptr<const SubTransfer> sub_transfer;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

}  // namespace crossdock

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace crossdock {

/// Uninitialised room for a pattern's ids and marks.
///
/// A request's ids are about the size at which malloc returns freed memory to the kernel, and faulting it back in can
/// take longer than a GPU takes to move the blocks. So a few such arrays are kept for reuse.
std::shared_ptr<std::uint64_t[]> allocate_ids(std::size_t count);

}  // namespace crossdock

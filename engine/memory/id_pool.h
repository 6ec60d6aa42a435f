#pragma once

// Allocates the arrays in which patterns keep their block ids.

#include <cstddef>
#include <cstdint>
#include <memory>

namespace crossdock {

/// Returns an uninitialised array for a pattern's ids and marks.
///
/// A request's ids are about the size at which malloc returns freed memory to the kernel. Faulting that memory back in
/// can take longer than a GPU takes to move the blocks, so a few such arrays are kept for reuse.
std::shared_ptr<std::uint64_t[]> allocate_ids(std::size_t count);

}  // namespace crossdock

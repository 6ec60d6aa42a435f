#pragma once

// Copies between scatter-gather lists in host memory.

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "crossdock/layout.h"
#include "engine/os/cursor.h"

namespace crossdock::os {

/// The layouts must have the same length. With `streaming`, the copy uses non-temporal stores, which bypass the cache,
/// if the processor has them. Either way, the copy's stores are ordered before any later store.
void copy(const Layout& from, const Layout& to, bool streaming = false);

/// Fills `entries` with the cursor's next runs, and merges runs that touch. Returns how many entries are used.
std::size_t list_runs(Cursor cursor, std::span<iovec> entries);

}  // namespace crossdock::os

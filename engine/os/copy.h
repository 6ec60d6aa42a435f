#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "crossdock/layout.h"
#include "engine/os/cursor.h"

namespace crossdock::os {

/// Copies between host layouts of one length. With `streaming`, the stores bypass the cache where the processor
/// can. Either way they are ordered before any later store.
void copy(const Layout& from, const Layout& to, bool streaming = false);

/// Lists the cursor's next runs, joining those that touch, until `room` is full. Returns how many entries it used.
std::size_t list_runs(Cursor cursor, std::span<iovec> room);

}  // namespace crossdock::os

#pragma once

// Compresses a slice of host memory into a frame, and back.

#include <cstdint>
#include <span>
#include <string_view>

#include "crossdock/layout.h"

namespace crossdock::compression {

/// A longer frame saves too little to be worth decoding, so its slice goes as it is.
inline std::uint64_t max_frame_bytes(std::uint64_t nbytes) { return nbytes * 15 / 16; }

/// Returns the frame's length, or 0 if the frame does not fit, or if the slice's first blocks do not shrink. Each byte
/// is read once, so the frame is valid even if another thread changes the memory meanwhile.
std::uint64_t compress(const Layout& from, std::span<char> frame);

/// Ends a frame whose index and blocks a kernel has written, for a slice of `nbytes`. Returns its length, or 0 if it
/// does not fit.
std::uint64_t pad(std::span<char> frame, std::uint64_t nbytes);

/// Returns whether the frame has the index of a slice of `nbytes`, with valid codes, and with every block inside the
/// frame.
bool has_valid_index(std::string_view frame, std::uint64_t nbytes);

/// Takes any bytes as `frame`, and returns false if they are damaged. Only blocks whose checksums match are stored.
bool decompress(std::string_view frame, const Layout& to);

}  // namespace crossdock::compression

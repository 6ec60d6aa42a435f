#pragma once

// Builds a layout from runs that come one at a time.

#include <cstdint>
#include <vector>

#include "crossdock/layout.h"

namespace crossdock {

/// Collects runs, and packs them into as few patterns as possible.
class RunList {
 public:
  explicit RunList(Layout& target) : target_(target) {}

  void add(std::uint64_t address, std::uint64_t length, std::uint32_t tag = 0);
  std::size_t pending() const { return addresses_.size(); }
  /// Appends the pending runs to the target layout.
  void flush();

 private:
  Layout& target_;
  std::vector<std::uint64_t> addresses_;
  std::vector<std::uint64_t> lengths_;
  std::uint32_t tag_ = 0;
};

}  // namespace crossdock

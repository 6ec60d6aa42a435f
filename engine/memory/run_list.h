#pragma once

#include <cstdint>
#include <vector>

#include "crossdock/layout.h"

namespace crossdock {

/// Collects runs one by one, and packs them into as few patterns as it can.
class RunList {
 public:
  explicit RunList(Layout& target) : target_(target) {}

  void add(std::uint64_t address, std::uint64_t length, std::uint32_t tag = 0);
  std::size_t pending() const { return addresses_.size(); }
  /// Appends to the target what was added.
  void flush();

 private:
  Layout& target_;
  std::vector<std::uint64_t> addresses_;
  std::vector<std::uint64_t> lengths_;
  std::uint32_t tag_ = 0;
};

}  // namespace crossdock

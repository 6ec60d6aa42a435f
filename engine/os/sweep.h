#pragma once

// Removes the dead entries of a container, at a constant cost for each entry that is added.

#include <cstddef>

namespace crossdock {

/// Belongs to one container, and is guarded by that container's lock.
class AmortizedSweep {
 public:
  /// Call this before adding an entry. It erases the dead ones only if the container has doubled since the last time.
  template <class Container, class IsDead>
  void erase_if_doubled(Container& entries, const IsDead& is_dead) {
    if (entries.size() <= 2 * size_after_sweep_) return;
    erase_if(entries, is_dead);
    size_after_sweep_ = entries.size();
  }

 private:
  std::size_t size_after_sweep_ = 0;
};

}  // namespace crossdock

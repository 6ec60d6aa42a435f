#pragma once

#include <vector>

namespace crossdock::cuda {

/// A static object of this class has a higher layer's kernels loaded with the engine's own, when a GPU is prepared.
///
/// CUDA would otherwise load a kernel at its first launch, and that may wait for a kernel that is waiting for a peer.
class Preload {
 public:
  /// `load` runs with the GPU's context current, and throws if it fails.
  explicit Preload(void (*load)()) noexcept { loaders().push_back(load); }

  static void load_all() {
    for (const auto load : loaders()) load();
  }

 private:
  static std::vector<void (*)()>& loaders() {
    static std::vector<void (*)()> all;
    return all;
  }
};

}  // namespace crossdock::cuda

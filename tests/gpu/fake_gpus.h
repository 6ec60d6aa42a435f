#pragma once

// What the CUDA shim makes of one GPU, and what the GPU tests share.

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <vector>

#include "crossdock/endpoint.h"
#include "tests/gpu/cuda_shim.h"

namespace crossdock::testing {

inline constexpr Place kFirstGpu{MemoryKind::cuda, 0};
inline constexpr Place kSecondGpu{MemoryKind::cuda, 1};
inline constexpr Place kPinned{MemoryKind::pinned};

/// Makes the engine see the first GPU twice, under two UUIDs. It must be called before the engine starts CUDA.
void show_gpu_twice();
/// Allocates zeroed memory that the engine takes to be on the second GPU.
Memory memory_on_second_gpu(std::uint64_t nbytes);

/// Until the result is dropped, the engine reads that value for the attribute.
[[nodiscard]] std::shared_ptr<void> fake_attribute(CUdevice_attribute attribute, int value);

/// Records how many thread blocks each kernel is launched with.
class KernelGrids {
 public:
  KernelGrids();
  /// Returns those since the last call.
  std::vector<unsigned> take();

 private:
  std::mutex mutex_;
  std::vector<unsigned> grids_;
  std::shared_ptr<void> hook_;
};

/// Copies between any two addresses, and waits for no other stream.
void copy_anywhere(std::uint64_t to, std::uint64_t from, std::size_t nbytes);
std::string bytes_of(const Region& region);
/// Fills the region with bytes that depend on the seed, and returns them.
std::string fill_randomly(const Region& region, unsigned seed);

class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override;
};

}  // namespace crossdock::testing

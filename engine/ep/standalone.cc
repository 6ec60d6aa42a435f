#include "engine/ep/standalone.h"

#include <atomic>
#include <thread>

#include "crossdock/interrupt.h"
#include "engine/device/gpu.h"
#include "engine/ep/cuda/standalone_launch.h"
#include "engine/ep/gpu_entry.h"
#include "engine/os/clock.h"

namespace crossdock::ep {
namespace {

template <class Arguments>
void launch_on(int device, void (*launch)(const Arguments&, void*), const Arguments& arguments, void* stream) {
  const auto bound = gpu().bind_thread(device);
  launch(arguments, stream);
}

}  // namespace

void map_to_slots(const SlotMapping& mapping, int device, void* stream) {
  if (device >= 0) {
    static auto* const launch = CROSSDOCK_GPU_ENTRY(crossdock_launch_slot_mapping);
    return launch_on(device, launch, mapping, stream);
  }
  for (std::int64_t entry = 0; entry < mapping.entries; ++entry) mapping.map(entry);
}

void quantize_nvfp4(const Nvfp4Quantization& quantization, int device, void* stream) {
  if (device >= 0) {
    static auto* const launch = CROSSDOCK_GPU_ENTRY(crossdock_launch_nvfp4_quantization);
    return launch_on(device, launch, quantization, stream);
  }
  for (std::int64_t group = 0; group < quantization.groups(); ++group) quantization.quantize(group);
}

void unpack_nvfp4(const Nvfp4Unpacking& unpacking, int device, void* stream) {
  if (device >= 0) {
    static auto* const launch = CROSSDOCK_GPU_ENTRY(crossdock_launch_nvfp4_unpacking);
    return launch_on(device, launch, unpacking, stream);
  }
  for (std::int64_t expert = 0; expert < unpacking.experts; ++expert) {
    for (std::int64_t row = 0; row < unpacking.rows_of(expert); ++row) unpacking.unpack(expert, row, 0, 1);
  }
}

void await_results(const ResultWait& wait, int device, void* stream) {
  if (device >= 0) {
    static auto* const launch = CROSSDOCK_GPU_ENTRY(crossdock_launch_result_wait);
    return launch_on(device, launch, wait, stream);
  }
  const Instant began = Clock::now();
  for (std::int64_t block = 0; block < wait.blocks(); ++block) {
    if (wait.end_row(block) <= wait.first_row(block)) continue;
    while (std::atomic_ref(wait.signals[block]).load(std::memory_order_acquire) < wait.threshold) {
      const Duration waited = Clock::now() - began;
      if (static_cast<u64>(waited.count()) >= wait.timeout_ns) {
        *wait.timed_out = 1;
        return;
      }
      InterruptScope::check();
      std::this_thread::sleep_for(poll_interval(waited));
    }
  }
}

}  // namespace crossdock::ep

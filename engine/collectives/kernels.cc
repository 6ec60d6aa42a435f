#include "engine/collectives/kernels.h"

#include "engine/collectives/cuda/launch.h"
#include "engine/device/gpu.h"
#include "engine/os/module.h"

namespace crossdock::collectives {
namespace {

/// Calls a function of the CUDA module, with the stream's GPU as the current one.
template <auto Function, class... Arguments>
void call_module(Stream stream, const Arguments&... arguments) {
  static const Launchers* const launchers = reinterpret_cast<decltype(&crossdock_collective_launchers)>(
      os::module_entry(kGpuModule, "crossdock_collective_launchers"))();
  const auto bound = gpu().bind_thread(stream.device);
  (launchers->*Function)(arguments..., stream.handle);
  if (stream.is_awaited) launchers->synchronize(stream.handle);
}

}  // namespace

void copy(const Blocks& blocks, const Targets& targets, Stream stream) {
  call_module<&Launchers::copy>(stream, blocks, targets);
}

void reduce(const Blocks& blocks, Reduction reduction, char* result, Stream stream) {
  call_module<&Launchers::reduce>(stream, blocks, reduction, result);
}

}  // namespace crossdock::collectives

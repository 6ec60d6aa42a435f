// Runs the scripts of tests/device/scripts.py: as kernels if nvcc compiles this file, and otherwise on the CPU.

#include <crossdock/device.h>

namespace {

using namespace crossdock::device;

enum Operation : u64 { kPut, kPutSignal, kWait, kFlush, kPutUntilRefused, kCopy };

struct Step {
  u64 operation, peer, source, target, nbytes, signal, value, patience, succeeded;
};

CROSSDOCK_FOR_GROUP bool run_step(const Group& group, Handle handle, char* buffer, const Step& step) {
  const u64 deadline = step.patience == 0 ? 0 : now() + step.patience;
  switch (step.operation) {
    case kPut:
      return put(group, handle, step.peer, step.source, step.target, step.nbytes);
    case kPutSignal:
      return put_signal(group, handle, step.peer, step.source, step.target, step.nbytes, step.signal, step.value);
    case kWait:
      return wait(group, handle, step.signal, step.value, deadline);
    case kFlush:
      return flush(group, handle, deadline);
    case kPutUntilRefused:
      while (group.all(now() < deadline)) {
        if (!put_signal(group, handle, step.peer, step.source, step.target, step.nbytes, step.signal)) return false;
      }
      return true;
    default:
      for (u64 at = group.rank(); at < step.nbytes; at += group.size())
        buffer[step.target + at] = buffer[step.source + at];
      return true;
  }
}

CROSSDOCK_FOR_GROUP void run_script(const Group& group, Handle handle, char* buffer, Step* script, int steps) {
  for (int index = 0; index < steps; ++index) {
    const bool succeeded = run_step(group, handle, buffer, script[index]);
    if (group.rank() + 1 == group.size()) script[index].succeeded = succeeded ? 1 : 0;
  }
}

#ifdef __CUDACC__
// With this many threads, a block's last warp is not whole.
constexpr unsigned kThreads = 80;

template <class Group, unsigned kSize>
__global__ void run_scripts(Handle handle, char* buffer, Step* scripts, unsigned count, int steps) {
  const unsigned index = blockIdx.x * ((kThreads + kSize - 1) / kSize) + threadIdx.x / kSize;
  if (index < count) run_script(Group(), handle, buffer, scripts + index * steps, steps);
}
#endif

}  // namespace

#ifdef __CUDACC__
extern "C" int run(int group_size, void* state, char* buffer, void* scripts, unsigned count, int steps) {
  const auto kernel = group_size == 1    ? run_scripts<Thread, 1>
                      : group_size == 32 ? run_scripts<Warp, 32>
                                         : run_scripts<Block, kThreads>;
  kernel<<<count, kThreads>>>({state}, buffer, static_cast<Step*>(scripts), count, steps);
  return cudaGetLastError();
}
#else
extern "C" void run(void* state, char* buffer, void* script, int steps) {
  run_script(Thread(), {state}, buffer, static_cast<Step*>(script), steps);
}
#endif

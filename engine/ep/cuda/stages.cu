// The kernels that run the iterations of a GPU group.

#include <array>
#include <cstddef>

#include "engine/device/cuda/check.h"
#include "engine/ep/cuda/block.h"
#include "engine/ep/cuda/launch.h"
#include "engine/ep/protocol/stages.h"

namespace crossdock::ep {
namespace {

/// A decode step is short enough for its fixed cost to count, and that cost is mostly the number of instructions on its
/// way. So each stage of a plain call has kernels of its own, from which the compiler drops all that it doesn't need.
enum class Stage : std::uint8_t { any, counts, first, middle, last };

bool is_aligned(const char* bytes) { return reinterpret_cast<u64>(bytes) % 16 == 0; }

bool is_plain_call(const Call& call) {
  const Shape& shape = call.shape;
  return shape.window_chunks == 1 && shape.expand && !shape.mask_failures && !call.in_place && !call.wait_ns &&
         call.row_bytes % 16 == 0 && is_aligned(call.input);
}
bool is_plain(const DispatchCall& call) {
  return is_plain_call(call) && !call.exact && !call.forward_handle && is_aligned(call.outputs.rows) &&
         (call.element == Element::bf16 || !call.quantizes());
}
bool is_plain(const CombineCall& call) {
  return is_plain_call(call) && call.element == Element::bf16 && call.input_stride % 16 == 0 &&
         is_aligned(call.output) && !call.biases[0] && !call.order_by_last_entry &&
         (call.per_expert_rows ? call.weights != nullptr : call.weighted);
}

/// Returns the same call, with what `is_plain` has found as constants.
template <bool kOneNode, class CallType>
CROSSDOCK_DEVICE CallType as_plain(CallType call) {
  Shape& shape = call.shape;
  shape.window_chunks = 1;
  shape.chunk_tokens = shape.max_tokens;
  shape.expand = true;
  shape.mask_failures = call.in_place = false;
  call.wait_ns = nullptr;
  if constexpr (kOneNode) {
    shape.nodes = 1;
    shape.is_gateway = shape.host_relay = false;
    shape.message_layout.head_bytes_per_token = 0;
  }
  if constexpr (CallType::kIsCombine) {
    call.element = Element::bf16;
    call.biases[0] = nullptr;
    call.order_by_last_entry = false;
    call.weighted = !call.per_expert_rows;
  } else {
    call.exact = false;
    call.labels = nullptr;
    call.forward_handle = nullptr;
  }
  return call;
}

/// Likewise for an iteration, whose one chunk goes through one stage.
template <Stage kStage, bool kOneNode>
CROSSDOCK_DEVICE Iteration as_plain(const Iteration& iteration) {
  const auto chunk_if = [](bool condition) { return Chunk{condition ? 0 : -1}; };
  return {.first = chunk_if(kStage == Stage::first),
          .middle = chunk_if(kStage == Stage::middle),
          .last = chunk_if(kStage == Stage::last),
          .next_middle = chunk_if(kStage == Stage::first && !kOneNode && iteration.next_middle),
          .next_last = chunk_if((kStage == Stage::first || kStage == Stage::middle) && iteration.next_last),
          .counts = kStage == Stage::counts,
          .begins = kStage == Stage::counts || (kStage == Stage::first && (kOneNode || iteration.begins)),
          .ends = kStage == Stage::last};
}

/// An iteration would miss the caches on its arguments, its state and its handle one line after another. Instead, its
/// warps load all of those at once.
template <class CallType>
CROSSDOCK_DEVICE void warm_caches(const CallType& call) {
  constexpr int kLineWords = 16;
  constexpr int kSectorWords = 8;
  constexpr int kThreadsForEach = 128;
  __shared__ volatile int unused;
  const int line = (warp::count_in_block() - 1 - warp::index_in_block()) * kLineWords;
  if (line < static_cast<int>(sizeof call / sizeof(int))) unused = reinterpret_cast<const int*>(&call)[line];
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();  // The kernel may have started before the last one has ended: see `launch`.
#endif
  const int word = static_cast<int>(threadIdx.x % kThreadsForEach) * kSectorWords;
  const int state_words = (offsetof(RankState, peers) + call.shape.ranks * sizeof(PeerView)) / sizeof(int);
  if (threadIdx.x / kThreadsForEach == 1 && word < state_words) unused = reinterpret_cast<const int*>(call.state)[word];
  if (threadIdx.x / kThreadsForEach == 2 && word < DispatchHandle::entries_at(call.shape)) unused = call.handle[word];
}

template <class CallType>
constexpr int kThreads = CallType::kIsCombine ? kCombineThreads : kDispatchThreads;

template <class CallType, Stage kStage, bool kOneNode, Rows kRows>
__global__ void __launch_bounds__(kThreads<CallType>, 1)
    iteration_kernel(const __grid_constant__ Iteration iteration, const __grid_constant__ CallType call) {
  __shared__ int scratch[CallType::kIsCombine || kStage == Stage::last ? 1 : kScratch];
  warm_caches(call);
  CudaBlock<kRows> block(*call.state, scratch);
  if constexpr (kStage == Stage::any) {
    run_iteration(block, call, iteration);
  } else {
    // The last stage of a plain call waits for no peer.
    if constexpr (kStage == Stage::last) block.let_next_iteration_start();
    run_iteration(block, as_plain<kOneNode>(call), as_plain<kStage, kOneNode>(iteration));
  }
}

__global__ void __launch_bounds__(kControlThreads, 1) control_kernel(const __grid_constant__ ControlCall call) {
  CudaBlock<> block(*call.state, nullptr);
  run_control(block, call);
}

template <class CallType>
using Kernel = void (*)(Iteration, CallType);

/// Indexed by Stage.
template <class CallType>
using Kernels = std::array<Kernel<CallType>, 5>;

template <class CallType>
constexpr Kernel<CallType> kGeneralKernel = iteration_kernel<CallType, Stage::any, false, Rows::any>;

template <class CallType, Rows kRows = Rows::aligned>
constexpr Kernels<CallType> kWithinNode = {kGeneralKernel<CallType>, nullptr,
                                           iteration_kernel<CallType, Stage::first, true, kRows>, nullptr,
                                           iteration_kernel<CallType, Stage::last, true, kRows>};

template <class CallType, Stage kStage>
constexpr Kernel<CallType> kFarKernel = iteration_kernel<CallType, kStage, false, Rows::aligned>;

// A combine never counts.
template <class CallType, Stage kCounts = CallType::kIsCombine ? Stage::first : Stage::counts>
constexpr Kernels<CallType> kBetweenNodes = {kGeneralKernel<CallType>, kFarKernel<CallType, kCounts>,
                                             kFarKernel<CallType, Stage::first>, kFarKernel<CallType, Stage::middle>,
                                             kFarKernel<CallType, Stage::last>};

Stage stage_of(const Iteration& iteration) {
  if (iteration.counts) return Stage::counts;
  if (iteration.first) return Stage::first;
  return iteration.middle ? Stage::middle : (iteration.last ? Stage::last : Stage::any);
}

template <class Function>
cudaFuncAttributes load_kernel(Function kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "load the experts' kernels");
  return attributes;
}

template <class... Lists>
void load_kernels(const Lists&... lists) {
  const auto load_list = [](const auto& list) {
    for (const auto kernel : list) {
      if (kernel) load_kernel(kernel);
    }
  };
  (load_list(lists), ...);
}

template <class CallType>
void launch(const Kernels<CallType>& within_node, const CallType& call, const Iteration& iteration,
            const Launch& where) {
  const Kernels<CallType>& kernels = call.shape.nodes == 1 ? within_node : kBetweenNodes<CallType>;
  Kernel<CallType> kernel = kernels[static_cast<std::size_t>(is_plain(call) ? stage_of(iteration) : Stage::any)];
  // The kernel's blocks may start as those of the stream's previous kernel end, which hides most of the launch.
  cudaLaunchAttribute early_start{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = where.blocks,
                                  .blockDim = kThreads<CallType>,
                                  .stream = static_cast<cudaStream_t>(where.stream),
                                  .attrs = &early_start,
                                  .numAttrs = where.may_start_early ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, iteration, call), "launch a kernel");
}

}  // namespace

bool crossdock_load_ep() {
  load_kernels(kWithinNode<DispatchCall>, kWithinNode<CombineCall>, kWithinNode<CombineCall, Rows::few>,
               kBetweenNodes<DispatchCall>, kBetweenNodes<CombineCall>);
  // Kernels that were built for GPUs before Hopper don't wait for their predecessors, even on a later GPU.
  return load_kernel(control_kernel).ptxVersion >= 90;
}

void crossdock_launch_dispatch(const DispatchCall& call, const Iteration& iteration, const Launch& where) {
  launch(kWithinNode<DispatchCall>, call, iteration, where);
}

void crossdock_launch_combine(const CombineCall& call, const Iteration& iteration, const Launch& where) {
  const std::int64_t rows = iteration.first ? std::int64_t{call.shape.ranks} * call.shape.max_tokens : call.tokens;
  const bool has_warp_for_each_piece = rows * call.row_bytes <= std::int64_t{where.blocks} * kCombineThreads * 16;
  launch(has_warp_for_each_piece ? kWithinNode<CombineCall, Rows::few> : kWithinNode<CombineCall>, call, iteration,
         where);
}

void crossdock_launch_control(const ControlCall& call, void* stream) {
  control_kernel<<<1, kControlThreads, 0, static_cast<cudaStream_t>(stream)>>>(call);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace crossdock::ep

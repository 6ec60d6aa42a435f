// The ThreadGroup of a GPU group, and the kernels that run each stage with it.
//
// No block ever waits for another block of its kernel, so a kernel ends however few of its blocks are resident.

#include <cuda/atomic>

#include "engine/device/cuda/check.h"
#include "engine/ep/cuda/launch.h"
#include "engine/ep/cuda/rows.h"
#include "engine/ep/protocol/stages.h"

namespace crossdock::ep {

constexpr int kDispatchThreads = 1024;
constexpr int kCombineThreads = 512;
constexpr int kControlThreads = 512;
constexpr unsigned kPartsPerWarp = 4;
// Nearly all of the 48 KiB of static shared memory that a block may have.
constexpr int kScratch = 3 * kMaxExperts - 256;

using SystemWord = cuda::atomic_ref<u64, cuda::thread_scope_system>;

CROSSDOCK_DEVICE unsigned divide_up(unsigned value, unsigned by) { return (value + by - 1) / by; }

class CudaBlock {
 public:
  static constexpr bool kWaitsSequentially = false;

  CROSSDOCK_DEVICE CudaBlock(RankState& state, int* scratch) : state_(state), scratch_(scratch) {}

  CROSSDOCK_DEVICE static u64 load(const u64* word) {
    return SystemWord(*const_cast<u64*>(word)).load(cuda::memory_order_acquire);
  }
  CROSSDOCK_DEVICE static u64 load_plain(const u64* word) { return *word; }
  CROSSDOCK_DEVICE static void store(u64* word, u64 value, u64* second = nullptr) {
    cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
    SystemWord(*word).store(value, cuda::memory_order_relaxed);
    if (second) SystemWord(*second).store(value, cuda::memory_order_relaxed);
  }
  CROSSDOCK_DEVICE static bool set_if_zero(u64* word, u64 value) { return atomicCAS(word, 0, value) == 0; }
  CROSSDOCK_DEVICE static void fence() { __threadfence_system(); }
  CROSSDOCK_DEVICE static u64 now() {
    u64 time = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  }
  CROSSDOCK_DEVICE static void pause(const u64* flag, u64 /*seen*/) {
    if (flag) __nanosleep(2000);
  }
  CROSSDOCK_DEVICE static void wake_proxy(ProxyMailbox& /*desk*/) {}

  CROSSDOCK_DEVICE static bool any(bool condition) { return __syncthreads_or(condition) != 0; }
  CROSSDOCK_DEVICE static bool is_first_block() { return blockIdx.x == 0; }
  CROSSDOCK_DEVICE bool is_last_block() {
    __syncthreads();
    if (gridDim.x == 1) return true;
    // This count orders every block's stores before the flags that the last block then raises for the peers.
    cuda::atomic_ref<unsigned, cuda::thread_scope_device> finished(state_.finished_blocks);
    const bool last = threadIdx.x == 0 && finished.fetch_add(1, cuda::memory_order_acq_rel) == gridDim.x - 1;
    if (last) finished.store(0, cuda::memory_order_relaxed);
    return any(last);
  }
  CROSSDOCK_DEVICE void detach_from_grid() { detached_ = true; }
  CROSSDOCK_DEVICE int* scratch() { return scratch_; }

  template <class Function>
  CROSSDOCK_DEVICE static void for_each(int count, const Function& function) {
    for (int index = static_cast<int>(threadIdx.x); index < count; index += static_cast<int>(blockDim.x))
      function(index);
    __syncthreads();
  }

  template <class Function>
  CROSSDOCK_DEVICE void for_each_by_warp(int count, const Function& function) {
    const int blocks = detached_ ? 1 : static_cast<int>(gridDim.x);
    for (int index = warp::index_in_block() * blocks + (detached_ ? 0 : static_cast<int>(blockIdx.x)); index < count;
         index += blocks * warp::count_in_block())
      function(index);
  }

  template <class Function>
  CROSSDOCK_DEVICE void for_each_in_grid(int count, const Function& function) {
    const int threads = static_cast<int>(blockDim.x * (detached_ ? 1 : gridDim.x));
    for (int index = static_cast<int>(threadIdx.x + (detached_ ? 0 : blockIdx.x * blockDim.x)); index < count;
         index += threads)
      function(index);
  }

  CROSSDOCK_DEVICE static void fill(char* bytes, std::int64_t count, int value) {
    const int word = static_cast<int>(0x01010101U * static_cast<unsigned>(value));
    if (is_aligned(bytes) && count % 16 == 0) {
      for (std::int64_t at = warp::lane(); at < count / 16; at += warp::kSize)
        reinterpret_cast<int4*>(bytes)[at] = {word, word, word, word};
    } else {
      for (std::int64_t at = warp::lane(); at < count; at += warp::kSize) bytes[at] = static_cast<char>(value);
    }
  }

  CROSSDOCK_DEVICE static void exclusive_scan(int* values, int count) {
    int carried = 0;
    for (int first = 0; first <= count && warp::index_in_block() == 0; first += warp::kSize) {
      const int at = first + warp::lane();
      int sum = at < count ? values[at] : 0;
      for (int distance = 1; distance < warp::kSize; distance *= 2) {
        const int earlier = warp::shuffle_up(sum, distance);
        if (warp::lane() >= distance) sum = add_saturating(sum, earlier);
      }
      const int before = warp::shuffle_up(sum, 1);
      if (at <= count) values[at] = add_saturating(carried, warp::lane() > 0 ? before : 0);
      carried = add_saturating(carried, warp::shuffle(sum, warp::kSize - 1));
    }
    __syncthreads();
  }

  // Each warp takes a run of tokens and numbers their rows within each bin. The counts of the earlier warps are then
  // added to those positions.
  CROSSDOCK_DEVICE void count_entries(const Step<CudaBlock, DispatchCall>& step, const TokenMessage& message) {
    const Shape& shape = step.shape;
    const int bins = shape.bins();
    const int by_expert = shape.expand ? 0 : shape.experts;
    const int warps = min(warp::count_in_block(), (kScratch - by_expert) / bins);
    const int run = (step.call.tokens + warps - 1) / warps * shape.top_k;
    const int total = step.call.tokens * shape.top_k;
    int* experts = scratch_ + warps * bins;
    for_each(warps * bins + by_expert, [&](int index) { scratch_[index] = 0; });

    const int stride = warp::kSize / shape.top_k * shape.top_k;
    const int end = min(total, (warp::index_in_block() + 1) * run);
    // The lanes that hold the entries of this lane's token.
    const warp::LaneMask siblings = warp::kAllLanes >> (warp::kSize - shape.top_k)
                                                           << (warp::lane() - warp::lane() % shape.top_k);
    int* counts = scratch_ + warp::index_in_block() * bins;
    for (int first = warp::index_in_block() * run; first < end; first += stride) {
      const bool mine = warp::lane() < stride && first + warp::lane() < end;
      Entry entry = mine ? step.read_entry(first + warp::lane()) : Entry{-1, -1, 0, 0};
      const int bin = entry.expert < 0 ? -1 : shape.bin_of(entry.expert);
      const warp::LaneMask alike = warp::match(bin);
      const int leader = warp::first_lane(alike & siblings);
      const warp::LaneMask rows = warp::ballot(leader == warp::lane()) & alike;
      if (bin >= 0) entry.position = counts[bin] + warp::count_lanes(rows & ((warp::LaneMask{1} << leader) - 1));
      warp::sync();
      if (bin >= 0 && warp::lane() == warp::first_lane(alike)) counts[bin] += warp::count_lanes(rows);
      if (bin >= 0 && !shape.expand) atomicAdd(experts + entry.expert, 1);
      warp::sync();
      if (mine) message.entries()[first + warp::lane()] = entry;
    }
    __syncthreads();

    for_each(bins + by_expert, [&](int index) {
      int count = index < bins ? 0 : experts[index - bins];
      for (int other = 0; other < warps && index < bins; ++other) {
        const int its = scratch_[other * bins + index];
        scratch_[other * bins + index] = count;
        count += its;
      }
      message.counts()[index] = count;
    });
    for_each(total, [&](int index) {
      Entry& entry = message.entries()[index];
      if (entry.expert >= 0) entry.position += scratch_[index / run * bins + shape.bin_of(entry.expert)];
    });
  }

  template <class AnyJob>
  CROSSDOCK_DEVICE void copy_rows(const AnyJob& job, bool skip_first_block) {
    const DispatchCall& call = job.step.call;
    for_each_part(job, job.quantizes() ? kPieceChannels : kCopyUnroll * warp::kSize * 16, skip_first_block,
                  [&](const Row& source, const RowPart& work) {
                    const bool vectorized = is_aligned(call, source, work);
                    if (job.quantizes()) {
                      if (call.element == Element::bf16)
                        return quantize_row<__nv_bfloat16>(source.bytes, call.fp8, call.width, vectorized, work);
                      if (call.element == Element::fp16)
                        return quantize_row<__half>(source.bytes, call.fp8, call.width, vectorized, work);
                      return quantize_row<float>(source.bytes, call.fp8, call.width, vectorized, work);
                    }
                    // The last part has the fewest pieces, so it copies the scales too.
                    if (work.part == work.parts - 1)
                      copy_scales(source.scales, call.scale_bytes / 4, job.scale_stride(), work);
                    copy_row<kCopyUnroll>(source.bytes, call.row_bytes, vectorized, work,
                                          [&](int operand) { return work.bytes(operand); });
                  });
  }

  template <class AnyJob>
  CROSSDOCK_DEVICE void sum_rows(const AnyJob& job) {
    const CombineCall& call = job.step.call;
    for_each_part(job, kSumUnroll * warp::kSize * 16, false, [&](const Row& target, const RowPart& work) {
      const bool vectorized = is_aligned(call, target, work);
      if (job.per_expert_rows()) {
        for (int operand = 0; operand < work.operands; ++operand) {
          char* out = job.row(target.bytes, work.key(operand)).bytes;
          copy_row<kSumUnroll>(work.bytes(operand), call.row_bytes, vectorized, {work.part, work.parts, 1},
                               [&](int) { return out; });
        }
        return;
      }
      if (AnyJob::kCopiesSingleOperand && work.operands == 1 && !call.weighted) {
        return copy_row<kSumUnroll>(work.bytes(0), call.row_bytes, vectorized, work, [&](int) { return target.bytes; });
      }
      if (call.element == Element::bf16) return sum_row<__nv_bfloat16>(target.bytes, call.width, vectorized, work);
      if (call.element == Element::fp16) return sum_row<__half>(target.bytes, call.width, vectorized, work);
      sum_row<float>(target.bytes, call.width, vectorized, work);
    });
  }

 private:
  CROSSDOCK_DEVICE static bool is_aligned(const char* bytes) { return reinterpret_cast<u64>(bytes) % 16 == 0; }
  CROSSDOCK_DEVICE static bool is_aligned(const Call& call, const Row& token_row, const RowPart& work) {
    return warp::all(call.row_bytes % 16 == 0 && is_aligned(token_row.bytes) &&
                     (warp::lane() >= work.operands || is_aligned(work.own.row.bytes)));
  }

  /// Takes one operand from each lane, drops those with repeated keys, and gives the one with the ith smallest key to
  /// lane i.
  CROSSDOCK_DEVICE static void sort_operands(const Operand& operand, RowPart& work) {
    int from = 0;
    for (int key = operand.key, least = 0; (least = warp::minimum(key)) != Operand::kNone; ++work.operands) {
      const int first = warp::first_lane(warp::ballot(key == least));
      if (warp::lane() == work.operands) from = first;
      if (key == least) key = Operand::kNone;
    }
    work.own.row = {RowPart::shuffle_pointer(operand.row.bytes, from),
                    RowPart::shuffle_pointer(operand.row.scales, from)};
    work.own.key = warp::shuffle(operand.key, from);
    work.own.weight = warp::shuffle(operand.weight, from);
  }

  // Rows are cut into enough parts that each warp gets a few, and a block's warps take its parts as they come free.
  // Consecutive rows come from different sources, so that all links are busy. The order of the sources varies from
  // token to token, so that no block gets the rows of only one source.
  template <class AnyJob, class Move>
  CROSSDOCK_DEVICE static void for_each_part(const AnyJob& job, int piece_bytes, bool skip_first_block,
                                             const Move& move) {
    __shared__ unsigned taken;
    const Call& call = job.step.call;
    const unsigned skipped = skip_first_block && gridDim.x > 1 ? 1 : 0;
    const unsigned blocks = gridDim.x - skipped;
    const unsigned sources = job.sources();
    const unsigned rows = sources * job.max_tokens();
    if (blockIdx.x < skipped || rows == 0) return;
    const unsigned pieces = divide_up(call.row_bytes, piece_bytes);
    const unsigned parts =
        divide_up(pieces, divide_up(pieces, divide_up(kPartsPerWarp * blocks * warp::count_in_block(), rows)));
    for_each(1, [](int) { taken = warp::count_in_block(); });

    for (unsigned turn = warp::index_in_block();;
         turn = warp::shuffle(warp::lane() == 0 ? atomicAdd(&taken, 1) : 0, 0)) {
      const unsigned item = turn * blocks + blockIdx.x - skipped;
      if (item >= rows * parts) return;
      const int token = static_cast<int>(item / parts / sources);
      const int source = static_cast<int>((item / parts + (token * 0x9e3779b1U >> 16)) % sources);
      if (token >= job.tokens(source)) continue;
      RowPart work{static_cast<int>(item % parts), static_cast<int>(parts), 0};
      const Operand operand = warp::lane() < job.entries() ? job.operand(source, token, warp::lane()) : Operand{};
      const unsigned present = warp::ballot(operand.key != Operand::kNone);
      sort_operands(operand, work);
      if (work.part == 0 && warp::lane() == 0) job.on_token(source, token, present);
      if (work.operands > 0 || AnyJob::kZeroesEmptyRows) move(job.token_row(source, token), work);
    }
  }

  RankState& state_;
  int* scratch_;
  bool detached_ = false;
};

namespace {

template <DispatchStage kStage>
__global__ void __launch_bounds__(kDispatchThreads, 1) dispatch_kernel(const __grid_constant__ DispatchCall call) {
  __shared__ int scratch[kStage != DispatchStage::gather ? kScratch : 1];
  CudaBlock block(*call.state, scratch);
  run_stage(block, call, kStage);
}

template <CombineStage kStage>
__global__ void __launch_bounds__(kCombineThreads, 1) combine_kernel(const __grid_constant__ CombineCall call) {
  CudaBlock block(*call.state, nullptr);
  run_stage(block, call, kStage);
}

__global__ void __launch_bounds__(kControlThreads, 1) control_kernel(const __grid_constant__ ControlCall call) {
  CudaBlock block(*call.state, nullptr);
  run_control(block, call);
}

// These are indexed by stage.
constexpr void (*kDispatchKernels[])(DispatchCall) = {
    dispatch_kernel<DispatchStage::count>, dispatch_kernel<DispatchStage::send>,
    dispatch_kernel<DispatchStage::await_tokens>, dispatch_kernel<DispatchStage::gather>};
constexpr void (*kCombineKernels[])(CombineCall) = {
    combine_kernel<CombineStage::rank_sum>, combine_kernel<CombineStage::await_rank_sums>,
    combine_kernel<CombineStage::node_sum>, combine_kernel<CombineStage::final_sum>};

template <class CallType>
void load_kernel(void (*kernel)(CallType)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "load the experts' kernels");
}

template <class CallType>
void launch_kernel(void (*kernel)(CallType), const CallType& call, unsigned blocks, int block_size, void* stream) {
  kernel<<<blocks, block_size, 0, static_cast<cudaStream_t>(stream)>>>(call);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace

void crossdock_load_ep() {
  for (const auto kernel : kDispatchKernels) load_kernel(kernel);
  for (const auto kernel : kCombineKernels) load_kernel(kernel);
  load_kernel(control_kernel);
}

void crossdock_launch_dispatch(const DispatchCall& call, DispatchStage stage, unsigned blocks, void* stream) {
  launch_kernel(kDispatchKernels[static_cast<int>(stage)], call, blocks, kDispatchThreads, stream);
}

void crossdock_launch_combine(const CombineCall& call, CombineStage stage, unsigned blocks, void* stream) {
  launch_kernel(kCombineKernels[static_cast<int>(stage)], call, blocks, kCombineThreads, stream);
}

void crossdock_launch_control(const ControlCall& call, void* stream) {
  launch_kernel(control_kernel, call, 1, kControlThreads, stream);
}

}  // namespace crossdock::ep

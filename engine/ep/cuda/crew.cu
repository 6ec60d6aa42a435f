// The stages on a GPU. No block waits for another of its kernel, so a kernel ends however few of them are resident.

#include <cuda/atomic>

#include "engine/device/cuda/check.h"
#include "engine/ep/cuda/rows.h"
#include "engine/ep/launch.h"
#include "engine/ep/stages.h"

namespace crossdock::ep {
namespace {

constexpr int threads_for(Stage stage) { return stage <= Stage::gather ? 1024 : 512; }
constexpr unsigned kPartsForEachWarp = 4;
constexpr int kScratch = 3 * kMaxExperts - 256;

using SystemWord = cuda::atomic_ref<Word, cuda::thread_scope_system>;

CROSSDOCK_STEP unsigned divide_up(unsigned value, unsigned by) { return (value + by - 1) / by; }

class BlockCrew {
 public:
  static constexpr bool kWaitsInTurn = false;

  CROSSDOCK_STEP BlockCrew(State& state, int* scratch) : state_(state), scratch_(scratch) {}

  CROSSDOCK_STEP static Word load(const Word* word) {
    return SystemWord(*const_cast<Word*>(word)).load(cuda::memory_order_acquire);
  }
  CROSSDOCK_STEP static Word peek(const Word* word) { return *word; }
  CROSSDOCK_STEP static void store(Word* word, Word value, Word* another = nullptr) {
    cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
    SystemWord(*word).store(value, cuda::memory_order_relaxed);
    if (another) SystemWord(*another).store(value, cuda::memory_order_relaxed);
  }
  CROSSDOCK_STEP static bool claim(Word* word, Word value) { return atomicCAS(word, 0, value) == 0; }
  CROSSDOCK_STEP static void fence() { __threadfence_system(); }
  CROSSDOCK_STEP static Word now() {
    Word time = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  }
  CROSSDOCK_STEP static void pause(const Word* flag, Word /*seen*/) {
    if (flag) __nanosleep(2000);
  }
  CROSSDOCK_STEP static void ring(Desk& /*desk*/) {}

  CROSSDOCK_STEP static bool any(bool condition) { return __syncthreads_or(condition) != 0; }
  CROSSDOCK_STEP static bool is_first_block() { return blockIdx.x == 0; }
  CROSSDOCK_STEP bool is_last_block() {
    __syncthreads();
    if (gridDim.x == 1) return true;
    // Peers see every block's stores through this count, and then the last block's flags.
    cuda::atomic_ref<unsigned, cuda::thread_scope_device> finished(state_.finished_blocks);
    const bool last = threadIdx.x == 0 && finished.fetch_add(1, cuda::memory_order_acq_rel) == gridDim.x - 1;
    if (last) finished.store(0, cuda::memory_order_relaxed);
    return any(last);
  }
  CROSSDOCK_STEP void go_on_alone() { alone_ = true; }
  CROSSDOCK_STEP int* scratch() { return scratch_; }

  template <class Function>
  CROSSDOCK_STEP static void each(int count, const Function& function) {
    for (int index = static_cast<int>(threadIdx.x); index < count; index += static_cast<int>(blockDim.x))
      function(index);
    __syncthreads();
  }

  template <class Function>
  CROSSDOCK_STEP void share_out(int count, const Function& function) {
    const int blocks = alone_ ? 1 : static_cast<int>(gridDim.x);
    for (int index = warp() * blocks + (alone_ ? 0 : static_cast<int>(blockIdx.x)); index < count;
         index += blocks * block_warps())
      function(index);
  }

  template <class Function>
  CROSSDOCK_STEP void each_everywhere(int count, const Function& function) {
    const int threads = static_cast<int>(blockDim.x * (alone_ ? 1 : gridDim.x));
    for (int index = static_cast<int>(threadIdx.x + (alone_ ? 0 : blockIdx.x * blockDim.x)); index < count;
         index += threads)
      function(index);
  }

  CROSSDOCK_STEP static void fill(char* bytes, std::int64_t count, int value) {
    const int word = static_cast<int>(0x01010101U * static_cast<unsigned>(value));
    if (is_wide(bytes) && count % 16 == 0) {
      for (std::int64_t at = lane(); at < count / 16; at += kWarp)
        reinterpret_cast<int4*>(bytes)[at] = {word, word, word, word};
    } else {
      for (std::int64_t at = lane(); at < count; at += kWarp) bytes[at] = static_cast<char>(value);
    }
  }

  CROSSDOCK_STEP static void scan(int* values, int count) {
    int carried = 0;
    for (int first = 0; first <= count && warp() == 0; first += kWarp) {
      const int at = first + lane();
      int sum = at < count ? values[at] : 0;
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, sum, distance);
        if (lane() >= distance) sum = add_saturating(sum, earlier);
      }
      const int before = __shfl_up_sync(kAllLanes, sum, 1);
      if (at <= count) values[at] = add_saturating(carried, lane() > 0 ? before : 0);
      carried = add_saturating(carried, __shfl_sync(kAllLanes, sum, kWarp - 1));
    }
    __syncthreads();
  }

  // Each warp numbers a run of tokens within their bins, and then adds what the warps before it have counted.
  CROSSDOCK_STEP void count_entries(const Step<BlockCrew>& step, const Parcel& parcel) {
    const Shape& shape = step.shape;
    const int bins = shape.bins();
    const int by_expert = shape.expand ? 0 : shape.experts;
    const int warps = min(block_warps(), (kScratch - by_expert) / bins);
    const int run = (step.call.tokens + warps - 1) / warps * shape.top_k;
    const int total = step.call.tokens * shape.top_k;
    int* experts = scratch_ + warps * bins;
    each(warps * bins + by_expert, [&](int index) { scratch_[index] = 0; });

    const int stride = kWarp / shape.top_k * shape.top_k;
    const int end = min(total, (warp() + 1) * run);
    const unsigned siblings = kAllLanes >> (kWarp - shape.top_k) << (lane() - lane() % shape.top_k);
    int* counts = scratch_ + warp() * bins;
    for (int first = warp() * run; first < end; first += stride) {
      const bool mine = lane() < stride && first + lane() < end;
      Entry entry = mine ? step.entry_of(first + lane()) : Entry{-1, -1, 0, 0};
      const int bin = entry.expert < 0 ? -1 : shape.bin_of(entry.expert);
      const unsigned alike = __match_any_sync(kAllLanes, bin);
      const int leader = __ffs(static_cast<int>(alike & siblings)) - 1;
      const unsigned rows = __ballot_sync(kAllLanes, leader == lane()) & alike;
      if (bin >= 0) entry.position = counts[bin] + __popc(rows & ((1U << leader) - 1));
      __syncwarp();
      if (bin >= 0 && lane() == __ffs(static_cast<int>(alike)) - 1) counts[bin] += __popc(rows);
      if (bin >= 0 && !shape.expand) atomicAdd(experts + entry.expert, 1);
      __syncwarp();
      if (mine) parcel.entries()[first + lane()] = entry;
    }
    __syncthreads();

    each(bins + by_expert, [&](int index) {
      int count = index < bins ? 0 : experts[index - bins];
      for (int other = 0; other < warps && index < bins; ++other) {
        const int its = scratch_[other * bins + index];
        scratch_[other * bins + index] = count;
        count += its;
      }
      parcel.counts()[index] = count;
    });
    each(total, [&](int index) {
      Entry& entry = parcel.entries()[index];
      if (entry.expert >= 0) entry.position += scratch_[index / run * bins + shape.bin_of(entry.expert)];
    });
  }

  template <class AnyJob>
  CROSSDOCK_STEP void spread(const AnyJob& job, bool spares_first_block) {
    const Call& call = job.step.call;
    for_each_portion(job, job.quantizes() ? kPieceChannels : kSpreadUnroll * kWarp * 16, spares_first_block,
                     [&](const Row& source, const Portion& portion) {
                       const bool wide = is_wide(call, source, portion);
                       if (job.quantizes()) {
                         if (call.element == Element::bf16)
                           return quantize_row<__nv_bfloat16>(source.bytes, call.scaling, call.width, wide, portion);
                         if (call.element == Element::fp16)
                           return quantize_row<__half>(source.bytes, call.scaling, call.width, wide, portion);
                         return quantize_row<float>(source.bytes, call.scaling, call.width, wide, portion);
                       }
                       // The part that has least of the row.
                       if (portion.part == portion.parts - 1)
                         copy_scales(source.scales, call.scale_bytes / 4, job.scale_stride(), portion);
                       copy_row<kSpreadUnroll>(source.bytes, call.row_bytes, wide, portion,
                                               [&](int term) { return portion.bytes(term); });
                     });
  }

  template <class AnyJob>
  CROSSDOCK_STEP void sum(const AnyJob& job) {
    const Call& call = job.step.call;
    for_each_portion(job, kSumUnroll * kWarp * 16, false, [&](const Row& target, const Portion& portion) {
      const bool wide = is_wide(call, target, portion);
      if (job.keeps_apart()) {
        for (int term = 0; term < portion.terms; ++term) {
          char* out = job.row(target.bytes, portion.key(term)).bytes;
          copy_row<kSumUnroll>(portion.bytes(term), call.row_bytes, wide, {portion.part, portion.parts, 1},
                               [&](int) { return out; });
        }
        return;
      }
      if (AnyJob::kCopies && portion.terms == 1 && !call.weighted) {
        return copy_row<kSumUnroll>(portion.bytes(0), call.row_bytes, wide, portion, [&](int) { return target.bytes; });
      }
      if (call.element == Element::bf16) return sum_row<__nv_bfloat16>(target.bytes, call.width, wide, portion);
      if (call.element == Element::fp16) return sum_row<__half>(target.bytes, call.width, wide, portion);
      sum_row<float>(target.bytes, call.width, wide, portion);
    });
  }

 private:
  CROSSDOCK_STEP static int block_warps() { return static_cast<int>(blockDim.x / kWarp); }
  CROSSDOCK_STEP static int warp() { return static_cast<int>(threadIdx.x / kWarp); }
  CROSSDOCK_STEP static bool is_wide(const char* bytes) { return reinterpret_cast<Word>(bytes) % 16 == 0; }
  CROSSDOCK_STEP static bool is_wide(const Call& call, const Row& pivot, const Portion& portion) {
    return __all_sync(kAllLanes, call.row_bytes % 16 == 0 && is_wide(pivot.bytes) &&
                                     (lane() >= portion.terms || is_wide(portion.own.row.bytes)));
  }

  /// Takes a term from each lane, and gives the ith that counts to lane i.
  CROSSDOCK_STEP static void order_terms(const Term& term, Portion& portion) {
    int from = 0;
    for (int key = term.key, least = 0; (least = __reduce_min_sync(kAllLanes, key)) != Term::kNone; ++portion.terms) {
      const int first = __ffs(static_cast<int>(__ballot_sync(kAllLanes, key == least))) - 1;
      if (lane() == portion.terms) from = first;
      if (key == least) key = Term::kNone;
    }
    portion.own.row = {Portion::pointer_of(term.row.bytes, from), Portion::pointer_of(term.row.scales, from)};
    portion.own.key = __shfl_sync(kAllLanes, term.key, from);
    portion.own.weight = __shfl_sync(kAllLanes, term.weight, from);
  }

  // Rows are cut into as many parts as give each warp a few, and a block's warps take its parts as they come free.
  // Sources take turns, so that all links are busy, in an order that varies, so that no block has only one's.
  template <class AnyJob, class Move>
  CROSSDOCK_STEP static void for_each_portion(const AnyJob& job, int piece_bytes, bool spares_first_block,
                                              const Move& move) {
    __shared__ unsigned taken;
    const Call& call = job.step.call;
    const unsigned spared = spares_first_block && gridDim.x > 1 ? 1 : 0;
    const unsigned blocks = gridDim.x - spared;
    const unsigned sources = job.sources();
    const unsigned rows = sources * job.most_tokens();
    if (blockIdx.x < spared || rows == 0) return;
    const unsigned pieces = divide_up(call.row_bytes, piece_bytes);
    const unsigned parts =
        divide_up(pieces, divide_up(pieces, divide_up(kPartsForEachWarp * blocks * block_warps(), rows)));
    each(1, [](int) { taken = block_warps(); });

    for (unsigned turn = warp();; turn = __shfl_sync(kAllLanes, lane() == 0 ? atomicAdd(&taken, 1) : 0, 0)) {
      const unsigned item = turn * blocks + blockIdx.x - spared;
      if (item >= rows * parts) return;
      const int token = static_cast<int>(item / parts / sources);
      const int source = static_cast<int>((item / parts + (token * 0x9e3779b1U >> 16)) % sources);
      if (token >= job.tokens(source)) continue;
      Portion portion{static_cast<int>(item % parts), static_cast<int>(parts), 0};
      const Term term = lane() < job.entries() ? job.term(source, token, lane()) : Term{};
      const unsigned present = __ballot_sync(kAllLanes, term.key != Term::kNone);
      order_terms(term, portion);
      if (portion.part == 0 && lane() == 0) job.note(source, token, present);
      if (portion.terms > 0 || AnyJob::kZeroes) move(job.pivot(source, token), portion);
    }
  }

  State& state_;
  int* scratch_;
  bool alone_ = false;
};

template <Stage kStage>
constexpr int kThreads = threads_for(kStage);

template <Stage kStage>
__global__ void __launch_bounds__(kThreads<kStage>, 1) run(const __grid_constant__ Call call) {
  __shared__ int scratch[kStage <= Stage::meet ? kScratch : 1];
  BlockCrew crew(*call.state, scratch);
  run_stage(crew, call, kStage);
}

constexpr void (*kKernels[])(Call) = {
    run<Stage::count>,        run<Stage::send>,    run<Stage::meet>,   run<Stage::gather>,  run<Stage::share>,
    run<Stage::await_shares>, run<Stage::forward>, run<Stage::finish>, run<Stage::abandon>, run<Stage::mask>};

}  // namespace

void crossdock_load_ep() {
  cudaFuncAttributes attributes;
  for (const auto kernel : kKernels) check(cudaFuncGetAttributes(&attributes, kernel), "load the experts' kernels");
}

void crossdock_launch_ep(const Call& call, Stage stage, unsigned blocks, void* stream) {
  kKernels[static_cast<int>(stage)]<<<blocks, threads_for(stage), 0, static_cast<cudaStream_t>(stream)>>>(call);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace crossdock::ep

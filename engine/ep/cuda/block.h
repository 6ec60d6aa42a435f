#pragma once

// The ThreadGroup of a GPU group: one block of a kernel.
//
// No block ever waits for another block of its kernel, so a kernel ends however few of its blocks are resident.

#include <cuda/atomic>

#include "engine/ep/cuda/rows.h"

namespace crossdock::ep {

constexpr int kDispatchThreads = 1024;
constexpr int kCombineThreads = 512;
constexpr int kControlThreads = 512;
constexpr unsigned kPartsPerWarp = 4;
// Nearly all of the 48 KiB of static shared memory that a block may have.
constexpr int kScratch = 3 * kMaxExperts - 256;

static_assert(kScratch >= kScratchWords);
// The most jobs that copy or sum rows in one iteration.
constexpr int kMaxJobs = 3;

CROSSDOCK_DEVICE unsigned divide_up(unsigned value, unsigned by) { return (value + by - 1) / by; }

/// What a kernel knows of its rows.
enum class Rows : std::uint8_t {
  any,
  aligned,  ///< All are vectorized, and those that are quantized or summed are bfloat16.
  few,      ///< They are aligned, and so few that a warp can take each 16 bytes of a lane.
};

template <Rows kRows = Rows::any>
class CudaBlock {
 public:
  static constexpr bool kWaitsSequentially = false;

  /// A barrier must come before the first job.
  CROSSDOCK_DEVICE CudaBlock(RankState& state, int* scratch) : state_(state), scratch_(scratch) {
    __shared__ unsigned taken[kMaxJobs];
    taken_ = taken;
    if (threadIdx.x < kMaxJobs) taken[threadIdx.x] = warp::count_in_block();
  }

  CROSSDOCK_DEVICE static void store(u64* word, u64 value, u64* second = nullptr) {
    device::release_fence();
    device::store_relaxed(word, value);
    if (second) device::store_relaxed(second, value);
  }
  CROSSDOCK_DEVICE static void store_after_fence(u64* word, u64 value) { device::store_relaxed(word, value); }
  CROSSDOCK_DEVICE static bool set_if_zero(u64* word, u64 value) { return atomicCAS(word, 0, value) == 0; }
  CROSSDOCK_DEVICE static void fence() { __threadfence_system(); }
  CROSSDOCK_DEVICE static bool spin(const u64* flag, u64 value, u64 deadline) {
    return device::wait(flag, value, deadline);
  }
  CROSSDOCK_DEVICE static void pause(const u64* /*flag*/, u64 /*seen*/) { __nanosleep(2000); }
  CROSSDOCK_DEVICE static void wake_proxy() {}
  CROSSDOCK_DEVICE static void let_next_iteration_start() {
#if __CUDA_ARCH__ >= 900
    cudaTriggerProgrammaticLaunchCompletion();
#endif
  }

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

  // These loops seldom take a second turn. Unrolling them would only put more code in a small call's way.
  template <class Function>
  CROSSDOCK_DEVICE static void start_each(int count, const Function& function) {
    CROSSDOCK_ROLLED
    for (int index = static_cast<int>(threadIdx.x); index < count; index += static_cast<int>(blockDim.x))
      function(index);
  }
  template <class Function>
  CROSSDOCK_DEVICE static void for_each(int count, const Function& function) {
    start_each(count, function);
    __syncthreads();
  }
  template <class Function>
  CROSSDOCK_DEVICE static void start_one(const Function& function) {
    if (threadIdx.x == blockDim.x - 1) function(0);
  }

  // The work starts with the last warps of the last blocks, since that on rows starts with the first.
  template <class Function>
  CROSSDOCK_DEVICE void for_each_by_warp(int count, const Function& function) {
    CROSSDOCK_ROLLED
    for (int index = warps_after(); index < count; index += warps()) function(index);
  }

  template <class Function>
  CROSSDOCK_DEVICE void for_each_in_grid(int count, const Function& function) {
    CROSSDOCK_ROLLED
    for (int index = warps_after() * warp::kSize + warp::lane(); index < count; index += warps() * warp::kSize)
      function(index);
  }

  CROSSDOCK_DEVICE static void fill(char* bytes, std::int64_t count, int value) {
    const int word = static_cast<int>(0x01010101U * static_cast<unsigned>(value));
    if (is_aligned(bytes) && count % 16 == 0) {
      CROSSDOCK_ROLLED
      for (std::int64_t at = warp::lane(); at < count / 16; at += warp::kSize)
        reinterpret_cast<int4*>(bytes)[at] = {word, word, word, word};
    } else {
      CROSSDOCK_ROLLED
      for (std::int64_t at = warp::lane(); at < count; at += warp::kSize) bytes[at] = static_cast<char>(value);
    }
  }

  CROSSDOCK_DEVICE static void copy_bytes(char* to, const char* from, std::int64_t nbytes, Blocks which) {
    const Share share = share_of(which);
    const std::int64_t count = nbytes / 16;
    const std::int64_t threads = std::int64_t{share.blocks} * blockDim.x;
    if (share.index >= share.blocks) return;
    CROSSDOCK_ROLLED
    for (std::int64_t at = (warp::index_in_block() * share.blocks + share.index) * warp::kSize + warp::lane();
         at < count; at += kCopyUnroll * threads) {
      int4 units[kCopyUnroll];
#pragma unroll
      for (int turn = 0; turn < kCopyUnroll; ++turn) {
        if (at + turn * threads < count)
          units[turn] = __ldcs(reinterpret_cast<const int4*>(from) + at + turn * threads);
      }
#pragma unroll
      for (int turn = 0; turn < kCopyUnroll; ++turn) {
        if (at + turn * threads < count) reinterpret_cast<int4*>(to)[at + turn * threads] = units[turn];
      }
    }
  }

  // Each warp takes a run of the values. A first pass finds the total of each run.
  CROSSDOCK_DEVICE static void exclusive_scan(int* values, int count) {
    __shared__ int totals[warp::kSize];
    const int run = (count / kDispatchThreads + 1) * warp::kSize;
    const int first = warp::index_in_block() * run;
    const int end = min(count + 1, first + run);
    int total = 0;
    CROSSDOCK_ROLLED
    for (int at = first + warp::lane(); at < min(end, count); at += warp::kSize)
      total = add_saturating(total, values[at]);
    total = sum_lanes(total);
    if (warp::lane() == 0) totals[warp::index_in_block()] = total;
    __syncthreads();
    int carried = first < end ? sum_lanes(warp::lane() < warp::index_in_block() ? totals[warp::lane()] : 0) : 0;
    CROSSDOCK_ROLLED
    for (int start = first; start < end; start += warp::kSize) {
      const int at = start + warp::lane();
      const int sum = scan_lanes(at < count ? values[at] : 0);
      const int before = warp::shuffle_up(sum, 1);
      if (at < end) values[at] = add_saturating(carried, warp::lane() > 0 ? before : 0);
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
    const int tokens_at_once = warp::kSize / shape.by_top_k;
    const int total = step.call.tokens * shape.top_k;
    const int stride = tokens_at_once * shape.top_k;
    int warps = 1;
    int run = stride;
    if (total > stride) {
      const int turns = (total + stride - 1) / stride;
      warps = min(min(warp::count_in_block(), turns), (kScratch - by_expert) / bins);
      run = (turns + warps - 1) / warps * stride;
    }
    int* experts = scratch_ + warps * bins;
    for_each(warps * bins + by_expert, [&](int index) { scratch_[index] = 0; });

    const int end = min(total, (warp::index_in_block() + 1) * run);
    // The lanes that hold the entries of this lane's token.
    const warp::LaneMask siblings = warp::kAllLanes >> (warp::kSize - shape.top_k)
                                                           << (warp::lane() / shape.by_top_k * shape.top_k);
    int* counts = scratch_ + warp::index_in_block() * bins;
    CROSSDOCK_ROLLED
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
#pragma unroll 4
      for (int other = 0; other < warps && index < bins; ++other) {
        const int its = scratch_[other * bins + index];
        scratch_[other * bins + index] = count;
        count += its;
      }
      message.counts()[index] = count;
    });
    if (warps == 1) return;
    CROSSDOCK_ROLLED
    for (int index = warp::index_in_block() * run + warp::lane(); index < end; index += warp::kSize) {
      Entry& entry = message.entries()[index];
      if (entry.expert >= 0) entry.position += counts[shape.bin_of(entry.expert)];
    }
    __syncthreads();
  }

  template <class AnyJob>
  CROSSDOCK_DEVICE void copy_rows(const AnyJob& job, Blocks which) {
    const DispatchCall& call = job.step.call;
    const unsigned pieces = job.quantizes() ? divide_up(call.row_bytes, kPieceChannels)
                                            : divide_up(call.row_bytes, kCopyUnroll * warp::kSize * 16);
    for_each_part(job, pieces, which, [&](int /*rank*/, const Row& source, const RowPart& work) {
      const bool vectorized = is_aligned(call, source, work);
      if (job.quantizes())
        return quantize_row(kRows == Rows::any ? call.element : Element::bf16, source.bytes, call.fp8, call.width,
                            vectorized, work);
      // The last part has the fewest pieces, so it copies the scales too.
      const int words = work.part == work.parts - 1 ? call.scale_bytes / 4 : 0;
      const Scales scales = load_scales(source.scales, 0, words);
      copy_row<kCopyUnroll>(source.bytes, call.row_bytes, vectorized, work);
      copy_scales(scales, source.scales, words, job.scale_stride(), work);
    });
  }

  template <class AnyJob>
  CROSSDOCK_DEVICE void sum_rows(const AnyJob& job, Blocks which) {
    const CombineCall& call = job.step.call;
    const unsigned short_pieces = divide_up(call.row_bytes, warp::kSize * 16);
    const unsigned pieces = kShortPieces ? short_pieces : divide_up(short_pieces, kSumUnroll);
    for_each_part(job, pieces, which, [&](int source, const Row& target, const RowPart& work) {
      const bool vectorized = is_aligned(call, target, work);
      // The warp loads one operand after another, so each lane has its own fetched meanwhile.
      if (AnyJob::kReadsInput && !kShortPieces && vectorized && work.parts == pieces && warp::lane() > 0 &&
          warp::lane() < work.operands) {
        constexpr int kPieceBytes = kSumUnroll * warp::kSize * 16;
        prefetch(work.own.row.bytes + work.part * kPieceBytes,
                 min(kPieceBytes, call.row_bytes - work.part * kPieceBytes));
      }
      if (!job.per_expert_rows() && !(AnyJob::kCopiesSingleOperand && work.operands == 1 && !call.weighted))
        return sum_row<kShortPieces>(call.element, target.bytes, call.width, vectorized, work);
      CROSSDOCK_ROLLED
      for (int operand = 0; operand < work.operands; ++operand) {
        const int row = job.per_expert_rows() && !job.is_packed(source) ? work.key(operand) : operand;
        copy_operand<kShortPieces ? 1 : kSumUnroll>(operand, job.message_row(target.bytes, row).bytes, call.row_bytes,
                                                    vectorized, work);
      }
    });
  }

 private:
  static constexpr bool kShortPieces = kRows == Rows::few;

  /// This block's place among those that share a job. It has no part in the job if `index` is out of range.
  struct Share {
    unsigned index;
    unsigned blocks;
  };

  CROSSDOCK_DEVICE static Share share_of(Blocks which) {
    if (which == Blocks::all || gridDim.x == 1) return {blockIdx.x, gridDim.x};
    if (which == Blocks::lower_half) return {blockIdx.x, gridDim.x / 2};
    const unsigned skipped = which == Blocks::upper_half ? gridDim.x / 2 : 1;
    return {blockIdx.x - skipped, gridDim.x - skipped};
  }

  CROSSDOCK_DEVICE int warps() const { return static_cast<int>(detached_ ? 1 : gridDim.x) * warp::count_in_block(); }
  /// How many of `warps` come after this one, if those of the blocks take turns.
  CROSSDOCK_DEVICE int warps_after() const {
    const int index = warp::index_in_block();
    return warps() - 1 - (detached_ ? index : index * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x));
  }

  /// Returns the sum of all lanes' values, none of which is negative, or else the largest int.
  CROSSDOCK_DEVICE static int sum_lanes(int value) {
    const unsigned high = warp::sum(static_cast<unsigned>(value) >> 16);
    const unsigned low = warp::sum(static_cast<unsigned>(value) & 0xffff);
    return static_cast<int>(min((u64{high} << 16) + low, u64{0x7fffffff}));
  }
  /// Returns the sum of the values of this lane and the lower ones.
  CROSSDOCK_DEVICE static int scan_lanes(int sum) {
    for (int distance = 1; distance < warp::kSize; distance *= 2) {
      const int earlier = warp::shuffle_up(sum, distance);
      if (warp::lane() >= distance) sum = add_saturating(sum, earlier);
    }
    return sum;
  }

  CROSSDOCK_DEVICE static bool is_aligned(const char* bytes) { return reinterpret_cast<u64>(bytes) % 16 == 0; }
  CROSSDOCK_DEVICE static bool is_aligned(const Call& call, const Row& token_row, const RowPart& work) {
    return kRows != Rows::any || warp::all(call.row_bytes % 16 == 0 && is_aligned(token_row.bytes) &&
                                           (warp::lane() >= work.operands || is_aligned(work.own.row.bytes)));
  }

  /// Takes one operand from each lane, drops those with repeated keys, and gives the one with the ith smallest key to
  /// lane i.
  template <bool kIsCombine>
  CROSSDOCK_DEVICE static void sort_operands(const Operand& operand, RowPart& work) {
    int from = 0;
    CROSSDOCK_ROLLED
    for (int key = operand.key, least = 0; (least = warp::minimum(key)) != Operand::kNone; ++work.operands) {
      const int first = warp::first_lane(warp::ballot(key == least));
      if (warp::lane() == work.operands) from = first;
      if (key == least) key = Operand::kNone;
    }
    work.own.row.bytes = RowPart::shuffle_pointer(operand.row.bytes, from);
    if constexpr (kIsCombine) {
      work.own.key = warp::shuffle(operand.key, from);
      work.own.weight = warp::shuffle(operand.weight, from);
    } else {
      work.own.row.scales = RowPart::shuffle_pointer(operand.row.scales, from);
    }
  }

  /// Divides two numbers below 2^20, far sooner than `/` does.
  CROSSDOCK_DEVICE static unsigned divide_small(unsigned value, unsigned by) {
    return static_cast<unsigned>(__fdividef(static_cast<float>(value) + 0.5F, static_cast<float>(by)));
  }

  // Rows are cut into enough parts that each warp gets one, or a few if rows differ in their work. A block's warps take
  // its parts as they come free. Consecutive rows come from different sources, so that all links are busy. The order of
  // the sources varies from token to token, so that no block gets the rows of only one source.
  template <class AnyJob, class Move>
  CROSSDOCK_DEVICE void for_each_part(const AnyJob& job, unsigned pieces, Blocks which, const Move& move) {
    unsigned* taken = taken_++;
    const Shape& shape = job.step.shape;
    const Share share = share_of(which);
    const unsigned rows = job.sources() * shape.tokens_in(job.chunk, job.max_tokens());
    const unsigned warps = share.blocks * warp::count_in_block();
    const unsigned wanted = AnyJob::kHasOwnTokens ? warps : kPartsPerWarp * warps;
    unsigned parts = pieces;
    if (u64{rows} * pieces > wanted) {
      const unsigned most = rows < wanted ? divide_small(wanted, rows) : 1;
      parts = divide_small(pieces - 1, divide_small(pieces - 1, most) + 1) + 1;
    }
    const unsigned items = share.index < share.blocks ? rows * parts : 0;

    for (unsigned item = warp::index_in_block() * share.blocks + share.index; item < items;) {
      const auto row = static_cast<int>(parts == 1 ? item : divide_small(item, parts));
      const int index = AnyJob::kHasOwnTokens ? row : row / shape.by_ranks;
      const int shuffled = row + static_cast<int>(index * 0x9e3779b1U >> 16);
      const int source = AnyJob::kHasOwnTokens ? 0 : shuffled - shuffled / shape.by_ranks * shape.ranks;
      const int token = job.first_token() + index;
      if (token < job.tokens(source)) {
        RowPart work{static_cast<int>(item - row * parts), static_cast<int>(parts), 0, {}, AnyJob::kStagesRows};
        if (job.has_one_operand()) {
          work.own = job.operand(source, token, 0);
          work.operands = 1;
        } else {
          sort_operands<std::decay_t<decltype(job.step.call)>::kIsCombine>(
              warp::lane() < job.entries() ? job.operand(source, token, warp::lane()) : Operand{}, work);
        }
        if (work.operands > 0 || AnyJob::kZeroesEmptyRows) move(source, job.token_row(source, token), work);
      }
      if (items <= warps) return;
      item = warp::shuffle(warp::lane() == 0 ? atomicAdd(taken, 1) : 0, 0) * share.blocks + share.index;
    }
  }

  RankState& state_;
  int* scratch_;
  unsigned* taken_;  ///< For the next job: how many of its parts this block's warps have taken.
  bool detached_ = false;
};

}  // namespace crossdock::ep

#include "engine/device/cuda/launcher.h"

#include <atomic>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "crossdock/limits.h"
#include "engine/device/cuda/driver.h"
#include "engine/device/cuda/kernels.h"
#include "engine/device/cuda/preload.h"
#include "engine/device/cuda/warp.h"
#include "engine/os/cursor.h"
#include "engine/os/system.h"

namespace crossdock::cuda {
namespace {

constexpr std::size_t kSlots = 12;
constexpr std::uint64_t kLongCopyBytes = 16 << 20;
// Reading a flag costs far less than asking the driver, but only the driver reports a failure.
constexpr Duration kQueryInterval = 200us;
constexpr std::size_t kWordBytes = sizeof(std::uint64_t);
constexpr std::size_t kPatternWords = sizeof(TablePattern) / kWordBytes;
constexpr std::size_t kTableWords =
    2 * (Gpu::kMaxPatterns * (kPatternWords + 3 + 2 * limits::kAxes) + 2 * Gpu::kMaxBlocks);

std::size_t words_for(const Layout& layout) {
  std::size_t words = 0;
  for (const Pattern& pattern : layout.patterns()) {
    words += kPatternWords + (pattern.ids ? pattern.blocks() : 0) + (pattern.marks ? pattern.count + 1 : 0) +
             std::size_t{2} * pattern.depth;
  }
  return words;
}

// Copies the ids as 32-bit values, and returns whether they all fit.
CROSSDOCK_VECTORISED bool narrow(std::uint32_t* __restrict to, const std::uint64_t* __restrict ids, std::size_t count) {
  std::uint64_t bits = 0;
  for (std::size_t index = 0; index < count; ++index) {
    to[index] = static_cast<std::uint32_t>(ids[index]);
    bits |= ids[index];
  }
  return (bits >> 32) == 0;
}

// Returns how many words of the table are used.
std::size_t fill_table(std::uint64_t* table, const Layout& from, const Layout& to) {
  std::size_t used = (from.patterns().size() + to.patterns().size()) * kPatternWords;
  const auto take = [&](std::size_t words) { return static_cast<std::uint32_t>(std::exchange(used, used + words)); };
  const auto add = [&](const std::uint64_t* words, std::size_t count) {
    std::memcpy(table + used, words, count * kWordBytes);
    return take(count);
  };
  std::uint64_t* next = table;
  for (const Layout* layout : {&from, &to}) {
    for (const Pattern& pattern : layout->patterns()) {
      TablePattern entry{pattern.start, pattern.base, pattern.size, pattern.stride,
                         static_cast<std::uint32_t>(pattern.count)};
      if (pattern.ids) {
        const std::uint64_t blocks = pattern.blocks();
        entry.narrow_ids = narrow(reinterpret_cast<std::uint32_t*>(table + used), pattern.ids, blocks) ? 1 : 0;
        entry.ids = entry.narrow_ids != 0 ? take((blocks + 1) / 2) : add(pattern.ids, blocks);
      }
      if (pattern.depth > 0) {
        entry.depth = static_cast<std::uint16_t>(pattern.depth);
        entry.axes = add(pattern.axes, std::size_t{2} * pattern.depth);
        entry.skipped = pattern.skipped;
      }
      if (pattern.marks) entry.marks = add(pattern.marks, pattern.count + 1);
      std::memcpy(next, &entry, sizeof entry);
      next += kPatternWords;
    }
  }
  return used;
}

// Chooses CopyPlan::cell_bytes. Small runs of a regular size go faster if each lane of a warp looks up one of them.
std::uint32_t cell_for(const Layout& from, const Layout& to) {
  constexpr std::uint64_t kLargestCell = 512;
  constexpr std::uint64_t kSmallestCell = 16;
  const std::uint64_t runs = std::max(from.runs(), to.runs());
  if (runs < 1024 || from.nbytes() / runs > 4 * kLargestCell) return 0;
  std::uint64_t bits = kLargestCell;
  for (const Layout* layout : {&from, &to}) {
    for (const Pattern& pattern : layout->patterns()) bits |= pattern.marks ? 1 : pattern.size;
  }
  const std::uint64_t cell = bits & -bits;
  return cell < kSmallestCell ? 0 : static_cast<std::uint32_t>(cell);
}

// Chooses CopyPlan::tile_bytes. A warp copies the runs of its tile one after another, so small runs get small tiles.
// Large tiles save look-ups, but only a large copy has enough tiles to keep every SM busy. Large tiles also slow writes
// to the host, so a copy with a cap on its SMs, as every copy to the host has, never gets them.
std::uint32_t tile_for(const Layout& from, const Layout& to, bool capped) {
  const std::uint64_t mean_run = from.nbytes() / std::max(from.runs(), to.runs());
  const std::uint64_t largest = !capped && from.nbytes() >= (256 << 20) ? 16384 : 4096;
  return static_cast<std::uint32_t>(std::clamp<std::uint64_t>(std::bit_ceil(4 * mean_run), 64, largest));
}

}  // namespace

class Launcher::Launch final : public GpuWork {
 public:
  Launch(Launcher& launcher, const Slot& slot) : launcher_(launcher), slot_(slot) {}

  // NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded by then
  ~Launch() override {
    if (!finished_) {
      const ContextScope scope(launcher_.context_);
      driver().cuStreamSynchronize(slot_.stream);
    }
    const std::scoped_lock lock(launcher_.mutex_);
    launcher_.free_.push_back(slot_);
  }

  bool done() override {
    if (finished_) return true;
    if (flag_) {
      if (std::atomic_ref(*flag_).load(std::memory_order_acquire) != 0) return finished_ = true;
      const Instant now = Clock::now();
      if (now < next_query_) return false;
      next_query_ = now + kQueryInterval;
    }
    const ContextScope scope(launcher_.context_);
    return finished_ = is_done(driver().cuStreamQuery(slot_.stream));
  }

  std::uint64_t value() const override { return *slot_.result; }
  const Slot& slot() const { return slot_; }

  /// Has the stream set a flag in host memory, after a system-wide fence. Where the driver refuses stream memory
  /// operations, `done` asks the driver each time instead. The context must be current.
  void end_with_flag() {
    auto* flag = reinterpret_cast<std::uint32_t*>(slot_.host_table);
    std::atomic_ref(*flag).store(0);
    if (driver().cuStreamWriteValue32(slot_.stream, os::address_of(flag), 1, CU_STREAM_WRITE_VALUE_DEFAULT) ==
        CUDA_SUCCESS) {
      flag_ = flag;
      next_query_ = Clock::now() + kQueryInterval;
    }
  }

 private:
  Launcher& launcher_;
  Slot slot_;
  bool finished_ = false;
  std::uint32_t* flag_ = nullptr;
  Instant next_query_;
};

Launcher::Launcher(CUcontext context) : context_(context) {
  const ContextScope scope(context);
  load_kernels();
  load_compression_kernels();
  Preload::load_all();
  void* host_tables = nullptr;
  CUdeviceptr device_tables = 0;
  constexpr std::size_t kBytes = kSlots * kTableWords * kWordBytes;
  check(driver().cuMemAlloc(&device_tables, kBytes), "allocate the kernels' tables");
  check(driver().cuMemHostAlloc(&host_tables, kBytes + kSlots * kWordBytes, CU_MEMHOSTALLOC_DEVICEMAP),
        "allocate the kernels' tables");
  // Someone is waiting for a copy, so its thread blocks get priority over the model's. A short copy also gets priority
  // over a long copy. Higher priorities have lower numbers.
  int lowest = 0;
  int highest = 0;
  check(driver().cuCtxGetStreamPriorityRange(&lowest, &highest), "make a stream");
  for (std::size_t index = 0; index < kSlots; ++index) {
    Slot slot{.host_table = static_cast<std::uint64_t*>(host_tables) + index * kTableWords,
              .device_table = device_tables + index * kTableWords * kWordBytes,
              .result = static_cast<std::uint64_t*>(host_tables) + kSlots * kTableWords + index};
    check(driver().cuStreamCreateWithPriority(&slot.for_short, CU_STREAM_NON_BLOCKING, highest), "make a stream");
    check(driver().cuStreamCreateWithPriority(&slot.for_long, CU_STREAM_NON_BLOCKING, highest + 1), "make a stream");
    free_.push_back(slot);
  }
}

std::unique_ptr<Launcher::Launch> Launcher::take_slot(std::uint64_t nbytes) {
  const std::scoped_lock lock(mutex_);
  if (free_.empty()) return nullptr;
  Slot& slot = free_.back();
  slot.stream = nbytes < kLongCopyBytes ? slot.for_short : slot.for_long;
  auto launch = std::make_unique<Launch>(*this, slot);
  free_.pop_back();
  return launch;
}

CopyPlan Launcher::make_plan(const Slot& slot, const Layout& from, const Layout& to, unsigned** counter) {
  if (words_for(from) + words_for(to) + (counter ? 1 : 0) > kTableWords)
    throw std::logic_error("a copy has too many runs for one kernel");
  CopyPlan plan{nullptr, from.nbytes(), static_cast<std::uint32_t>(from.patterns().size()),
                static_cast<std::uint32_t>(to.patterns().size())};
  std::size_t used = fill_table(slot.host_table, from, to);
  std::memcpy(plan.inline_table, slot.host_table, std::min<std::size_t>(used, CopyPlan::kInlineWords) * kWordBytes);
  plan.patterns_inline = (plan.source_patterns + plan.target_patterns) * kPatternWords <= CopyPlan::kInlineWords;
  if (used > CopyPlan::kInlineWords) plan.table = os::pointer<std::uint64_t>(slot.device_table);
  if (counter) {
    *counter = os::pointer<unsigned>(slot.device_table + used * kWordBytes);
    slot.host_table[used++] = 0;
  }
  if (plan.table || counter)
    check(driver().cuMemcpyHtoDAsync(slot.device_table, slot.host_table, used * kWordBytes, slot.stream), "upload ids");
  return plan;
}

std::unique_ptr<GpuWork> Launcher::copy(const Layout& from, const Layout& to, unsigned sms) {
  std::unique_ptr<Launch> launch = take_slot(from.nbytes());
  if (!launch) return nullptr;
  const ContextScope scope(context_);
  CopyPlan plan = make_plan(launch->slot(), from, to);
  plan.cell_bytes = cell_for(from, to);
  // Each lane looks up one cell, so a tile of small runs has as many cells as a warp has lanes.
  plan.tile_bytes = plan.cell_bytes != 0 ? warp::kSize * plan.cell_bytes : tile_for(from, to, sms > 0);
  launch_copy(plan, sms, launch->slot().stream);
  return launch;
}

std::unique_ptr<GpuWork> Launcher::compress(const Layout& from, std::span<char> frame, unsigned sms) {
  std::unique_ptr<Launch> launch = take_slot(from.nbytes());
  if (!launch) return nullptr;
  const ContextScope scope(context_);
  unsigned* counter = nullptr;
  const CopyPlan plan = make_plan(launch->slot(), from, {}, &counter);
  launch_compress(plan, frame, counter, sms, launch->slot().stream);
  return launch;
}

std::unique_ptr<GpuWork> Launcher::decompress(const char* frame, const Layout& to, unsigned sms) {
  std::unique_ptr<Launch> launch = take_slot(to.nbytes());
  if (!launch) return nullptr;
  const Slot& slot = launch->slot();
  const ContextScope scope(context_);
  *slot.result = 0;
  launch_decompress(make_plan(slot, to, {}), frame, slot.result, sms, slot.stream);
  return launch;
}

std::unique_ptr<GpuWork> Launcher::copy_by_driver(const Layout& from, const Layout& to) {
  std::unique_ptr<Launch> launch = take_slot(from.nbytes());
  if (!launch) return nullptr;
  const ContextScope scope(context_);
  for (Cursor source(from), target(to); !source.ended();) {
    const std::uint64_t length = std::min(source.left(), target.left());
    check(driver().cuMemcpyAsync(target.address(), source.address(), length, launch->slot().stream), "copy on the GPU");
    source.advance(length);
    target.advance(length);
  }
  launch->end_with_flag();
  return launch;
}

std::unique_ptr<GpuWork> Launcher::apply(const Atomic& atomic, std::uint64_t address) {
  std::unique_ptr<Launch> launch = take_slot(kWordBytes);
  if (!launch) return nullptr;
  const ContextScope scope(context_);
  launch_atomic(atomic, address, launch->slot().result, launch->slot().stream);
  return launch;
}

}  // namespace crossdock::cuda

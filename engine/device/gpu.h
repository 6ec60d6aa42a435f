#pragma once

// The engine's interface to a GPU. The implementation is a module that is loaded on first use: see cuda/module.cc.

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "crossdock/info.h"
#include "crossdock/layout.h"
#include "engine/device/atomic.h"

namespace crossdock {

/// Work that has been queued on a GPU. For a kernel or a copy, the destructor waits until the work has ended.
class GpuWork {
 public:
  virtual ~GpuWork() = default;

  /// Never blocks. Throws if the work failed. Once the result is true, all processes see what the work wrote.
  virtual bool done() = 0;
  /// Once the work is done, returns an atomic's old word, or 1 if `decompress` has found damage.
  virtual std::uint64_t value() const { return 0; }
};

/// How another process can map an allocation. The values travel on the wire.
enum class GpuSharing : std::uint8_t { none = 0, legacy = 1, descriptor = 2, fabric = 3 };

/// The smallest shareable range that contains some bytes. It is one allocation, or adjacent mappings of CUDA's virtual
/// memory management (VMM) API.
struct GpuRange {
  std::uint64_t base = 0;
  std::uint64_t size = 0;
  int device = 0;
  GpuSharing sharing = GpuSharing::none;
  /// Changes once any part of the range has been freed, even if a new allocation gets the same addresses.
  std::uint64_t fingerprint = 0;
  /// Whether a range with fabric handles can be shared by descriptors too. Those need no IMEX channel.
  bool has_descriptors = false;
};

/// One shareable piece of a range.
struct GpuHandle {
  std::uint64_t size = 0;
  std::array<char, 64> bytes{};
  int descriptor = -1;  ///< If it is set, it is used instead of `bytes`. The caller must close it.
};

/// A peer's range, mapped by adding its handles in order. The destructor unmaps it, which may wait for the device.
class GpuImport {
 public:
  virtual ~GpuImport() = default;

  virtual void add(const GpuHandle& handle) = 0;
  virtual std::uint64_t mapped_bytes() const = 0;
  virtual std::uint64_t address() const = 0;
};

/// Everything that the engine asks of CUDA. Every call is thread-safe. No call changes the thread's current device, or
/// invalidates a graph capture. A failure throws std::runtime_error. Memory that is not where the caller said throws
/// std::invalid_argument.
class Gpu {
 public:
  /// The most blocks on each side of one copy.
  static constexpr std::uint64_t kMaxBlocks = 1 << 15;
  /// The most patterns on each side of one copy.
  static constexpr std::uint64_t kMaxPatterns = 1 << 10;
  /// This many SMs saturate the bus to the host. Using more would only take them from the model.
  static constexpr unsigned kSmsForHostCopies = 16;
  /// The same for the link to another GPU.
  static constexpr unsigned kSmsForPeerCopies = 24;
  /// The most runs on each side of one `copy_by_driver`.
  static constexpr std::uint64_t kMaxDriverRuns = 64;

  virtual ~Gpu() = default;

  virtual const std::vector<GpuInfo>& devices() = 0;
  /// Loads kernels and makes streams, so that no later call has to.
  virtual void prepare(int device) = 0;
  /// Returns the device that was prepared last, or -1.
  virtual int prepared_device() = 0;

  /// Returns zeroed memory. Freeing it may wait for the device.
  virtual std::shared_ptr<void> allocate(int device, std::uint64_t size) = 0;
  /// Lets every device reach host memory at its own address, until the result is destroyed.
  virtual std::shared_ptr<void> pin(int device, void* data, std::uint64_t size) = 0;
  /// Returns the shareable range that contains the bytes.
  virtual GpuRange inspect(int device, std::uint64_t address, std::uint64_t size) = 0;
  /// Returns a handle to the piece of the range that starts at `offset`. With `local`, the handle may be a descriptor.
  virtual GpuHandle share(const GpuRange& range, std::uint64_t offset, bool local) = 0;
  /// CUDA can't map a legacy handle read-only, so `writable` has no effect on one.
  virtual std::unique_ptr<GpuImport> import(int device, GpuSharing sharing, std::uint64_t size, bool writable) = 0;
  /// Returns whether kernels on `device` can make native atomics on the memory of the GPU `owner`.
  virtual bool has_peer_atomics(int device, int owner) = 0;
  /// Lets kernels on `device` reach a range of this process. Throws if they can't.
  virtual void allow_access(int device, const GpuRange& range) = 0;

  /// How a NIC reaches a dma-buf. On Grace, the standard mapping leads through the CPU, and `pcie` leads through the
  /// GPU's own PCIe link. Only a NIC's Data Direct path can use `pcie`, and that path can use nothing else.
  enum class DmaBufMapping : std::uint8_t { standard, pcie };
  /// Returns a dma-buf of whole pages of GPU memory, for a NIC. The caller must close the descriptor.
  virtual int export_dma_buf(int device, std::uint64_t address, std::uint64_t size, DmaBufMapping mapping) = 0;
  /// Makes a blocking copy into the allocation return only once the bytes are there, so that a NIC can then read them.
  /// The driver refuses this for VMM mappings, which is not treated as an error.
  virtual void synchronize_copies_to(int device, std::uint64_t address) = 0;
  /// Makes the writes that a NIC has completed visible to kernels.
  virtual void flush_nic_writes(int device) = 0;
  /// Returns whether a running kernel sees a NIC's writes with no flush, once it has seen anything that followed them.
  virtual bool orders_nic_writes(int device) = 0;
  /// Lets one of the engine's threads call another CUDA library. Until the result is destroyed, the device is current,
  /// and the thread's calls invalidate no graph capture.
  virtual std::shared_ptr<void> bind_thread(int device) = 0;
  /// Returns a cudaStream_t that doesn't synchronize with the default stream.
  virtual std::shared_ptr<void> make_stream(int device) = 0;

  /// Returns the work that is now queued on a stream, or null if there is none.
  virtual std::unique_ptr<GpuWork> mark(int device, void* stream) = 0;
  /// Returns the work before an event's latest record, or null if that work is done. Recording the event again does not
  /// affect the result.
  virtual std::unique_ptr<GpuWork> snapshot(void* event) = 0;

  /// Each of these launches one kernel. If too many kernels are in flight, the result is null, and the caller should
  /// try again soon. A copy uses at most `sms` SMs, or any number if `sms` is 0.
  virtual std::unique_ptr<GpuWork> copy(int device, const Layout& from, const Layout& to, unsigned sms) = 0;
  virtual std::unique_ptr<GpuWork> apply(int device, const Atomic& atomic, std::uint64_t address) = 0;
  /// As `copy`, but with one of the driver's copies for each run. Between two GPUs, those take no SM.
  virtual std::unique_ptr<GpuWork> copy_by_driver(int device, const Layout& from, const Layout& to) = 0;
  /// As `copy`, but into a frame of engine/compression, which must be aligned to 16 bytes and have room for its index.
  /// The index is always written, so it tells whether the blocks have fitted.
  virtual std::unique_ptr<GpuWork> compress(int device, const Layout& from, std::span<char> frame, unsigned sms) = 0;
  /// The caller must have checked the frame's index.
  virtual std::unique_ptr<GpuWork> decompress(int device, const char* frame, const Layout& to, unsigned sms) = 0;
};

inline constexpr const char* kGpuModule = "libcrossdock_cuda.so";

/// Returns why GPU memory can't be used here, or an empty string. Only a thorough check starts the driver, after which
/// a forked child can't use it.
std::string gpu_unavailable_reason(bool thorough);

/// Starts the driver at the first call. Throws Error if there is no GPU to use.
Gpu& gpu();

/// Returns null unless `gpu()` has succeeded in this process.
Gpu* started_gpu();

/// Returns how many SMs a copy may use if one side is host memory. `cap` is the setting cuda_max_sms.
inline unsigned sms_for_host_copy(std::uint64_t cap) {
  return cap == 0 || cap > Gpu::kSmsForHostCopies ? Gpu::kSmsForHostCopies : static_cast<unsigned>(cap);
}

/// Returns whether each run takes longer to copy than to hand to the driver, so that the driver's copies keep up.
inline bool has_long_runs(const Layout& from, const Layout& to) {
  constexpr std::uint64_t kLongRun = 1 << 20;
  return from.nbytes() >= kLongRun * std::max(from.runs(), to.runs());
}

/// Returns how many bytes of a layout, from `offset` on, one copy can take.
inline std::uint64_t fit_one_copy(const Layout& layout, std::uint64_t offset, std::uint64_t max_bytes) {
  const std::uint64_t length = layout.fit_blocks(offset, max_bytes, Gpu::kMaxBlocks);
  const Pattern* first = layout.find(offset);
  // Cutting a slice out can add a pattern at either end.
  const auto most = static_cast<std::ptrdiff_t>(Gpu::kMaxPatterns - 2);
  const auto all = layout.patterns();
  return all.data() + all.size() - first <= most ? length : std::min(length, first[most].start - offset);
}

}  // namespace crossdock

#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "crossdock/info.h"
#include "crossdock/layout.h"
#include "engine/device/atomic.h"

namespace crossdock {

/// WorkRequest that a GPU has been given. Destroying a copy or an atomic waits for it to end.
class GpuWork {
 public:
  virtual ~GpuWork() = default;

  /// Never blocks. Throws if the work failed. Once it is true, all processes see what the work wrote.
  virtual bool done() = 0;
  /// The old word, once an atomic is done.
  virtual std::uint64_t value() const { return 0; }
};

/// How another process can map an allocation. The values travel on the wire.
enum class GpuSharing : std::uint8_t { none = 0, legacy = 1, descriptor = 2, fabric = 3 };

/// The smallest range round some bytes that can be shared: one allocation, or a row of VMM mappings.
struct GpuRange {
  std::uint64_t base = 0;
  std::uint64_t size = 0;
  int device = 0;
  GpuSharing sharing = GpuSharing::none;
  /// Differs once any of it has been freed, even if the addresses come back.
  std::uint64_t fingerprint = 0;
};

/// One shareable piece of a range.
struct GpuHandle {
  std::uint64_t size = 0;
  std::array<char, 64> bytes{};
  int descriptor = -1;  ///< Instead of `bytes`. It stays the caller's to close.
};

/// A peer's range, mapped piece by piece in order. Unmapped when destroyed, which may wait for the device.
class GpuImport {
 public:
  virtual ~GpuImport() = default;

  virtual void add(const GpuHandle& handle) = 0;
  virtual std::uint64_t mapped_bytes() const = 0;
  virtual std::uint64_t address() const = 0;
};

/// All that the engine asks of CUDA. Thread-safe. No call changes the thread's current device or spoils a graph
/// capture. Failures throw std::runtime_error; memory that isn't what it was said to be, std::invalid_argument.
class Gpu {
 public:
  /// The most blocks on each side of one copy.
  static constexpr std::uint64_t kMaxBlocks = 1 << 15;
  /// The most patterns on each side of one copy.
  static constexpr std::uint64_t kMaxPatterns = 1 << 10;
  /// Enough to fill the bus to the host; more would only be taken from the model.
  static constexpr unsigned kSmsForHostCopies = 16;

  virtual ~Gpu() = default;

  virtual const std::vector<GpuInfo>& devices() = 0;
  /// Loads kernels and makes streams, so that no later call has to.
  virtual void prepare(int device) = 0;
  /// The device that was prepared last, or -1.
  virtual int prepared_device() = 0;

  /// Zeroed. Freeing may wait for the device.
  virtual std::shared_ptr<void> allocate(int device, std::uint64_t size) = 0;
  /// Lets every device reach host memory at its own address, until the result is destroyed.
  virtual std::shared_ptr<void> pin(int device, void* data, std::uint64_t size) = 0;
  virtual GpuRange inspect(int device, std::uint64_t address, std::uint64_t size) = 0;
  /// The piece of the range that starts at `offset`.
  virtual GpuHandle share(const GpuRange& range, std::uint64_t offset) = 0;
  /// CUDA can't map a legacy handle read-only, so there `writable` changes nothing.
  virtual std::unique_ptr<GpuImport> import(int device, GpuSharing sharing, std::uint64_t size, bool writable) = 0;
  /// Whether atomics of kernels on `device` are atomic with those on `owner`, in the memory of `owner`.
  virtual bool has_peer_atomics(int device, int owner) = 0;
  /// Lets kernels on `device` reach a range of this process. Throws if they can't.
  virtual void allow_access(int device, const GpuRange& range) = 0;

  /// A dma-buf of whole pages of GPU memory, for a NIC. The descriptor is the caller's to close.
  virtual int export_dma_buf(int device, std::uint64_t address, std::uint64_t size) = 0;
  /// For memory that a NIC will read: a blocking copy into its allocation then returns only once the bytes are there.
  /// The driver refuses that for VMM mappings, which is not an error.
  virtual void synchronize_copies_to(int device, std::uint64_t address) = 0;
  /// Once a NIC says that it has written to the GPU: makes sure that kernels see it.
  virtual void flush_nic_writes(int device) = 0;
  /// For a thread of the engine's own that calls another CUDA library. Until the result is destroyed, the device is
  /// current and the thread's calls spoil no capture.
  virtual std::shared_ptr<void> bind_thread(int device) = 0;
  /// A cudaStream_t that waits for no other.
  virtual std::shared_ptr<void> make_stream(int device) = 0;

  /// The work now queued on a stream; null if there is none.
  virtual std::unique_ptr<GpuWork> mark(int device, void* stream) = 0;
  /// The work before an event's latest record; null if it is done. A later record changes nothing.
  virtual std::unique_ptr<GpuWork> snapshot(void* event) = 0;

  /// One kernel on at most `sms` SMs, or all if 0. These return null if too many are in flight: try again soon.
  virtual std::unique_ptr<GpuWork> copy(int device, const Layout& from, const Layout& to, unsigned sms) = 0;
  virtual std::unique_ptr<GpuWork> apply(int device, const Atomic& atomic, std::uint64_t address) = 0;
};

inline constexpr const char* kGpuModule = "libcrossdock_cuda.so";

/// Why GPU memory can't be used here; empty if it may be. Doesn't start the driver, so a fork stays safe.
std::string gpu_obstacle();

/// Starts the driver at the first call. Throws Error if there is no GPU to use.
Gpu& gpu();

/// Null unless `gpu()` has succeeded in this process.
Gpu* started_gpu();

/// The SMs for a copy with host memory on one side, under the user's cap.
inline unsigned sms_for_host_copy(std::uint64_t cap) {
  return cap == 0 || cap > Gpu::kSmsForHostCopies ? Gpu::kSmsForHostCopies : static_cast<unsigned>(cap);
}

/// How many bytes of a layout, from `offset` on, one copy can take.
inline std::uint64_t fit_one_copy(const Layout& layout, std::uint64_t offset, std::uint64_t max_bytes) {
  const std::uint64_t length = layout.fit_blocks(offset, max_bytes, Gpu::kMaxBlocks);
  const Pattern* first = layout.find(offset);
  // Cutting a slice out can add a pattern at either end.
  const auto most = static_cast<std::ptrdiff_t>(Gpu::kMaxPatterns - 2);
  const auto all = layout.patterns();
  return all.data() + all.size() - first <= most ? length : std::min(length, first[most].start - offset);
}

}  // namespace crossdock

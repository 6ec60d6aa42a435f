// Implements the Gpu interface with CUDA. This is the entry point of libcrossdock_cuda.so.

#include <atomic>
#include <deque>
#include <memory>
#include <stdexcept>

#include "crossdock/api.h"
#include "engine/device/cuda/driver.h"
#include "engine/device/cuda/events.h"
#include "engine/device/cuda/launcher.h"
#include "engine/device/cuda/memory.h"
#include "engine/os/once.h"
#include "engine/os/text.h"

namespace crossdock::cuda {
namespace {

GpuInfo describe(int index) {
  CUdevice device = 0;
  std::array<char, 256> name{};
  std::array<char, 32> pci_address{};
  CUuuid uuid{};
  std::size_t memory = 0;
  GpuInfo info{.index = index};
  for (const CUresult result :
       {driver().cuDeviceGet(&device, index), driver().cuDeviceGetName(name.data(), name.size(), device),
        driver().cuDeviceGetUuid(&uuid, device), driver().cuDeviceTotalMem(&memory, device),
        driver().cuDeviceGetPCIBusId(pci_address.data(), pci_address.size(), device),
        driver().cuDeviceGetAttribute(&info.sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device)}) {
    check(result, "describe a GPU");
  }
  info.name = name.data();
  for (const char letter : std::string_view(pci_address.data())) info.pci_address += static_cast<char>(tolower(letter));
  info.memory_bytes = memory;
  info.uuid = "GPU";
  for (std::size_t at = 0; at < sizeof uuid.bytes; ++at) {
    const bool starts_group = at == 0 || (at >= 4 && at <= 10 && at % 2 == 0);
    info.uuid += fmt::format("{}{:02x}", starts_group ? "-" : "", uuid.bytes[at] & 0xff);
  }
  return info;
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu() {
    int count = 0;
    check(driver().cuInit(0), "start the NVIDIA driver");
    check(driver().cuDeviceGetCount(&count), "count the GPUs");
    if (count == 0) throw std::runtime_error("no GPU is visible");
    for (int index = 0; index < count; ++index) {
      infos_.push_back(describe(index));
      states_.emplace_back();
    }
  }

  const std::vector<GpuInfo>& devices() override { return infos_; }

  void prepare(int index) override {
    launcher(index);
    prepared_ = index;
  }
  int prepared_device() override { return prepared_; }

  std::shared_ptr<void> allocate(int index, std::uint64_t size) override { return cuda::allocate(device(index), size); }

  std::shared_ptr<void> pin(int index, void* data, std::uint64_t size) override {
    return cuda::pin(device(index), data, size);
  }

  GpuRange inspect(int index, std::uint64_t address, std::uint64_t size) override {
    return cuda::inspect(device(index), address, size);
  }

  GpuHandle share(const GpuRange& range, std::uint64_t offset, bool local) override {
    return cuda::share(device(range.device), range, offset, local);
  }

  std::unique_ptr<GpuImport> import(int index, GpuSharing sharing, std::uint64_t size, bool writable) override {
    return cuda::import(device(index), sharing, size, writable);
  }

  bool has_peer_atomics(int index, int owner) override {
    CUdevice from = 0;
    CUdevice to = 0;
    int native = 0;
    return driver().cuDeviceGet(&from, index) == CUDA_SUCCESS && driver().cuDeviceGet(&to, owner) == CUDA_SUCCESS &&
           driver().cuDeviceGetP2PAttribute(&native, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, from, to) ==
               CUDA_SUCCESS &&
           native != 0;
  }

  void allow_access(int index, const GpuRange& range) override {
    cuda::allow_access(device(index), device(range.device), range.base);
  }

  int export_dma_buf(int index, std::uint64_t address, std::uint64_t size, DmaBufMapping mapping) override {
    // This is CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE, which headers before CUDA 12.8 lack.
    constexpr std::uint64_t kPcieMapping = 1;
    const std::uint64_t flags = mapping == DmaBufMapping::pcie ? kPcieMapping : 0;
    const ContextScope scope(device(index).context);
    int descriptor = -1;
    check(
        driver().cuMemGetHandleForAddressRange(&descriptor, address, size, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, flags),
        "make a dma-buf");
    return descriptor;
  }

  void synchronize_copies_to(int index, std::uint64_t address) override {
    const ContextScope scope(device(index).context);
    const unsigned on = 1;
    driver().cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address);
  }

  void flush_nic_writes(int index) override {
    const ContextScope scope(device(index).context);
    const CUresult result = driver().cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                                                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
    // On a device that doesn't support the flush, launching the next kernel orders the writes.
    if (result != CUDA_ERROR_NOT_SUPPORTED) check(result, "flush a NIC's writes");
  }

  bool orders_nic_writes(int index) override {
    return device_attribute(index, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
           CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
  }

  std::shared_ptr<void> bind_thread(int index) override {
    return std::make_shared<ContextScope>(device(index).context);
  }

  std::shared_ptr<void> make_stream(int index) override {
    CUcontext context = device(index).context;
    const ContextScope scope(context);
    CUstream stream = nullptr;
    check(driver().cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0), "make a stream");
    return {stream, [context](CUstream finished) {
              const ContextScope inner(context);
              driver().cuStreamDestroy(finished);
            }};
  }

  std::unique_ptr<GpuWork> mark(int index, void* stream) override {
    return events(index).mark(static_cast<CUstream>(stream));
  }

  std::unique_ptr<GpuWork> snapshot(void* event) override {
    // A stream may wait for an event of any device, so choose a device whose context exists already.
    CUdevice current = 0;
    const int index = driver().cuCtxGetDevice(&current) == CUDA_SUCCESS ? current : std::max(prepared_device(), 0);
    return events(index).snapshot(static_cast<CUevent>(event));
  }

  std::unique_ptr<GpuWork> copy(int index, const Layout& from, const Layout& to, unsigned sms) override {
    return launcher(index).copy(from, to, sms);
  }

  std::unique_ptr<GpuWork> apply(int index, const Atomic& atomic, std::uint64_t address) override {
    return launcher(index).apply(atomic, address);
  }

  std::unique_ptr<GpuWork> copy_by_driver(int index, const Layout& from, const Layout& to) override {
    return launcher(index).copy_by_driver(from, to);
  }

  std::unique_ptr<GpuWork> compress(int index, const Layout& from, std::span<char> frame, unsigned sms) override {
    return launcher(index).compress(from, frame, sms);
  }

  std::unique_ptr<GpuWork> decompress(int index, const char* frame, const Layout& to, unsigned sms) override {
    return launcher(index).decompress(frame, to, sms);
  }

 private:
  template <class Part>
  struct Lazy {
    os::Once once;
    std::unique_ptr<Part> part;
  };

  struct State {
    std::atomic<CUcontext> context = nullptr;
    Lazy<Launcher> launcher;
    Lazy<Events> events;
  };

  State& state(int index) {
    if (index < 0 || index >= std::ssize(states_))
      throw std::invalid_argument(fmt::format("there is no cuda:{}", index));
    return states_[static_cast<std::size_t>(index)];
  }

  // The engine uses the device's primary context, as torch does.
  Device device(int index) {
    State& known = state(index);
    if (!known.context) {
      CUdevice handle = 0;
      CUcontext context = nullptr;
      check(driver().cuDeviceGet(&handle, index), "find a GPU");
      check(driver().cuDevicePrimaryCtxRetain(&context, handle), fmt::format("start cuda:{}", index));
      known.context = context;
    }
    return {index, known.context};
  }

  template <class Part>
  Part& get_or_make(int index, Lazy<Part>& lazy) {
    lazy.once.run([&] { lazy.part = std::make_unique<Part>(device(index).context); });
    return *lazy.part;
  }
  Launcher& launcher(int index) { return get_or_make(index, state(index).launcher); }
  Events& events(int index) { return get_or_make(index, state(index).events); }

  std::vector<GpuInfo> infos_;
  std::deque<State> states_;
  std::atomic<int> prepared_ = -1;
};

}  // namespace
}  // namespace crossdock::cuda

/// The result is never destroyed, because tensors may outlive everything else.
extern "C" CROSSDOCK_API crossdock::Gpu* crossdock_start_gpu() { return new crossdock::cuda::CudaGpu; }

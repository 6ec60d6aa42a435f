#include "engine/device/cuda/memory.h"

#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#include "engine/device/cuda/driver.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::cuda {
namespace {

static_assert(sizeof(CUipcMemHandle) == sizeof(GpuHandle::bytes) &&
              sizeof(CUmemFabricHandle) == sizeof(GpuHandle::bytes));

struct Attributes {
  unsigned memory_type = 0;
  int device = -1;
  unsigned managed = 0;
  unsigned legacy_capable = 0;
  CUmemoryPool pool = nullptr;
  std::uint64_t buffer_id = 0;
  std::uint64_t block_id = 0;
  std::uint64_t handle_types = 0;
  std::uint64_t allocation_base = 0;
  std::uint64_t allocation_size = 0;
  std::uint64_t mapping_base = 0;
  std::uint64_t mapping_size = 0;

  bool is_vmm() const { return legacy_capable == 0 && managed == 0 && !pool && handle_types != 0; }
};

Attributes attributes_of(std::uint64_t address) {
  Attributes found;
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,       CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_IS_MANAGED,        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                      CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,    CU_POINTER_ATTRIBUTE_BUFFER_ID,
                      CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID,   CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
                      CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,  CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                      CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, CU_POINTER_ATTRIBUTE_MAPPING_SIZE};
  std::array<void*, names.size()> values = {&found.memory_type,
                                            &found.device,
                                            &found.managed,
                                            &found.legacy_capable,
                                            static_cast<void*>(&found.pool),
                                            &found.buffer_id,
                                            &found.block_id,
                                            &found.handle_types,
                                            &found.allocation_base,
                                            &found.allocation_size,
                                            &found.mapping_base,
                                            &found.mapping_size};
  check(driver().cuPointerGetAttributes(names.size(), names.data(), values.data(), address), "inspect GPU memory");
  if (found.memory_type != CU_MEMORYTYPE_DEVICE && found.managed == 0) {
    throw std::invalid_argument("the memory is not all on a GPU; has its storage been freed?");
  }
  return found;
}

CUmemAllocationHandleType handle_type(GpuSharing sharing) {
  return sharing == GpuSharing::fabric ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
}

CUmemLocation location_of(Device device) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = device.index;
  return location;
}

/// Owns a VMM handle to physical memory.
struct PhysicalHandle {
  PhysicalHandle() = default;
  PhysicalHandle(const PhysicalHandle&) = delete;
  PhysicalHandle& operator=(const PhysicalHandle&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded by then
  ~PhysicalHandle() {
    if (handle != 0) driver().cuMemRelease(handle);
  }

  CUmemGenericAllocationHandle handle = 0;
};

/// A reserved range of virtual addresses, which is filled with VMM mappings from its start.
class VirtualRange final : public GpuImport {
 public:
  VirtualRange(Device device, GpuSharing sharing, std::uint64_t size, bool writable = true)
      : device_(device), sharing_(sharing), size_(size), writable_(writable) {
    check(driver().cuMemAddressReserve(&base_, size, 0, 0, 0), "reserve GPU addresses");
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded by then
  ~VirtualRange() override {
    if (!in_own_process()) return;
    const ContextScope scope(device_.context);
    CUdeviceptr next = base_;
    for (const std::uint64_t size : pieces_) driver().cuMemUnmap(std::exchange(next, next + size), size);
    driver().cuMemAddressFree(base_, size_);
  }

  void add(const GpuHandle& handle) override {
    const ContextScope scope(device_.context);
    auto bytes = handle.bytes;
    const GpuSharing sharing = handle.descriptor >= 0 ? GpuSharing::descriptor : sharing_;
    void* shared =
        sharing == GpuSharing::fabric ? bytes.data() : os::pointer(static_cast<std::uint64_t>(handle.descriptor));
    PhysicalHandle memory;
    check(driver().cuMemImportFromShareableHandle(&memory.handle, shared, handle_type(sharing)),
          "import the peer's GPU memory");
    map(memory, handle.size);
  }

  void map(const PhysicalHandle& memory, std::uint64_t size) {
    if (size == 0 || size > size_ - mapped_) throw std::runtime_error("the peer's GPU handles don't fit its buffer");
    const CUdeviceptr at = base_ + mapped_;
    check(driver().cuMemMap(at, size, 0, memory.handle, 0), "map GPU memory");
    pieces_.push_back(size);
    mapped_ += size;
    const CUmemAccessDesc access{location_of(device_),
                                 writable_ ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ};
    check(driver().cuMemSetAccess(at, size, &access, 1), "reach the memory from this GPU");
  }

  std::uint64_t mapped_bytes() const override { return mapped_; }
  std::uint64_t address() const override { return base_; }

 private:
  Device device_;
  GpuSharing sharing_;
  std::uint64_t size_;
  bool writable_;
  CUdeviceptr base_ = 0;
  std::uint64_t mapped_ = 0;
  std::vector<std::uint64_t> pieces_;
};

class LegacyImport final : public GpuImport {
 public:
  explicit LegacyImport(Device device) : device_(device) {}

  // NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded by then
  ~LegacyImport() override {
    if (base_ == 0 || !in_own_process()) return;
    const ContextScope scope(device_.context);
    driver().cuIpcCloseMemHandle(base_);
  }

  void add(const GpuHandle& handle) override {
    if (base_ != 0) throw std::runtime_error("the peer's GPU handles don't fit its buffer");
    const ContextScope scope(device_.context);
    CUipcMemHandle shared;
    std::memcpy(&shared, handle.bytes.data(), sizeof shared);
    check(driver().cuIpcOpenMemHandle(&base_, shared, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
          "open the peer's GPU memory");
    CUdeviceptr start = 0;
    std::size_t size = 0;
    check(driver().cuMemGetAddressRange(&start, &size, base_), "open the peer's GPU memory");
    size_ = start + size - base_;
  }

  std::uint64_t mapped_bytes() const override { return size_; }
  std::uint64_t address() const override { return base_; }

 private:
  Device device_;
  CUdeviceptr base_ = 0;
  std::uint64_t size_ = 0;
};

// Returns null if fabric handles don't work. Only trying shows that, because a device reports support for them even
// when no IMEX daemon runs.
std::shared_ptr<void> allocate_on_fabric(Device device, std::uint64_t size) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  // Descriptors serve a peer on this host that has no IMEX channel.
  properties.requestedHandleTypes =
      static_cast<CUmemAllocationHandleType>(CU_MEM_HANDLE_TYPE_FABRIC | CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  // Without this flag, no NIC can register the memory.
  properties.allocFlags.gpuDirectRDMACapable =
      device_attribute(device.index, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0 ? 1 : 0;
  properties.location = location_of(device);
  std::size_t unit = 0;
  if (driver().cuMemGetAllocationGranularity(&unit, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED) != CUDA_SUCCESS)
    return nullptr;
  const std::uint64_t rounded = (size + unit - 1) / unit * unit;
  PhysicalHandle memory;
  if (driver().cuMemCreate(&memory.handle, rounded, &properties, 0) != CUDA_SUCCESS) return nullptr;
  const auto range = std::make_shared<VirtualRange>(device, GpuSharing::fabric, rounded);
  range->map(memory, rounded);
  return {range, os::pointer(range->address())};
}

std::shared_ptr<void> allocate_legacy(Device device, std::uint64_t size) {
  // Round up to a page, because an importer maps whole pages and would see any other allocation in the same page.
  constexpr std::uint64_t kPage = 2 << 20;
  CUdeviceptr address = 0;
  check(driver().cuMemAlloc(&address, (size + kPage - 1) / kPage * kPage),
        fmt::format("allocate {} bytes on cuda:{}", group_digits(size), device.index));
  return {os::pointer(address), [device, address](void*) {
            if (!in_own_process()) return;
            const ContextScope scope(device.context);
            driver().cuMemFree(address);
          }};
}

void zero(std::uint64_t address, std::uint64_t size) {
  CUstream stream = nullptr;
  check(driver().cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0), "make a stream");
  const std::unique_ptr<CUstream_st, decltype(Driver::cuStreamDestroy)> owned(stream, driver().cuStreamDestroy);
  check(driver().cuMemsetD8Async(address, 0, size, stream), "zero GPU memory");
  check(driver().cuStreamSynchronize(stream), "zero GPU memory");
}

}  // namespace

std::shared_ptr<void> allocate(Device device, std::uint64_t size) {
  const ContextScope scope(device.context);
  std::shared_ptr<void> memory = allocate_on_fabric(device, size);
  if (!memory) memory = allocate_legacy(device, size);
  zero(os::address_of(memory.get()), size);
  return memory;
}

std::shared_ptr<void> pin(Device device, void* data, std::uint64_t size) {
  const ContextScope scope(device.context);
  check(driver().cuMemHostRegister(data, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
        fmt::format("pin {} bytes", group_digits(size)));
  std::shared_ptr<void> pinned(data, [device](void* memory) {
    if (!in_own_process()) return;
    const ContextScope inner(device.context);
    driver().cuMemHostUnregister(memory);
  });
  CUdeviceptr alias = 0;
  check(driver().cuMemHostGetDevicePointer(&alias, data, 0), "pin memory");
  if (alias != os::address_of(data)) throw std::runtime_error("this GPU can't reach pinned memory at its host address");
  return pinned;
}

GpuRange inspect(Device device, std::uint64_t address, std::uint64_t size) {
  const ContextScope scope(device.context);
  Attributes piece = attributes_of(address);
  if (piece.managed == 0 && piece.device != device.index) {
    throw std::invalid_argument(fmt::format("the memory is on cuda:{}, not on cuda:{}", piece.device, device.index));
  }
  if (!piece.is_vmm()) {
    if (address + size > piece.allocation_base + piece.allocation_size) {
      throw std::invalid_argument("the memory runs past the end of its GPU allocation");
    }
    return {piece.allocation_base, piece.allocation_size, device.index,
            piece.legacy_capable != 0 ? GpuSharing::legacy : GpuSharing::none, piece.buffer_id};
  }

  GpuRange range{piece.mapping_base, 0, device.index};
  std::uint64_t types = piece.handle_types;
  for (;; piece = attributes_of(range.base + range.size)) {
    if (piece.mapping_size == 0) throw std::invalid_argument("part of the GPU memory is not mapped");
    range.size += piece.mapping_size;
    range.fingerprint = (range.fingerprint * 0x100000001b3 + piece.buffer_id) * 0x100000001b3 + piece.block_id;
    types &= piece.handle_types;
    if (range.base + range.size >= address + size) break;
  }
  for (const GpuSharing sharing : {GpuSharing::descriptor, GpuSharing::fabric}) {
    if ((types & static_cast<unsigned>(handle_type(sharing))) != 0) range.sharing = sharing;
  }
  range.has_descriptors = (types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0;
  return range;
}

GpuHandle share(Device device, const GpuRange& range, std::uint64_t offset, bool local) {
  const ContextScope scope(device.context);
  GpuHandle handle;
  if (range.sharing == GpuSharing::none) {
    throw std::runtime_error("CUDA can't share this memory (managed, or from cudaMallocAsync); use allocate()");
  }
  if (range.sharing == GpuSharing::legacy) {
    CUipcMemHandle shared;
    check(driver().cuIpcGetMemHandle(&shared, range.base), "share GPU memory");
    std::memcpy(handle.bytes.data(), &shared, sizeof shared);
    handle.size = range.size;
    return handle;
  }
  handle.size = attributes_of(range.base + offset).mapping_size;
  PhysicalHandle memory;
  check(driver().cuMemRetainAllocationHandle(&memory.handle, os::pointer(range.base + offset)), "share GPU memory");
  const GpuSharing sharing = local && range.has_descriptors ? GpuSharing::descriptor : range.sharing;
  void* shared = sharing == GpuSharing::fabric ? static_cast<void*>(handle.bytes.data()) : &handle.descriptor;
  check(driver().cuMemExportToShareableHandle(shared, memory.handle, handle_type(sharing), 0), "share GPU memory");
  return handle;
}

std::unique_ptr<GpuImport> import(Device device, GpuSharing sharing, std::uint64_t size, bool writable) {
  const ContextScope scope(device.context);
  if (sharing == GpuSharing::legacy) return std::make_unique<LegacyImport>(device);
  return std::make_unique<VirtualRange>(device, sharing, size, writable);
}

void allow_access(Device device, Device owner, std::uint64_t address) {
  if (device.index == owner.index) return;
  const ContextScope scope(device.context);
  const CUresult enabled = driver().cuCtxEnablePeerAccess(owner.context, 0);
  if (enabled != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) check(enabled, "reach one GPU from another");
  unsigned flags = 0;
  check(driver().cuPointerGetAttribute(&flags, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address),
        "reach one GPU from another");
  if (flags != CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE)
    throw std::runtime_error("the memory isn't mapped for this GPU");
}

}  // namespace crossdock::cuda

#include "backends/cuda_ipc/cuda_ipc.h"

#include <map>

#include "backends/cuda_ipc/kernel_link.h"
#include "crossdock/limits.h"
#include "engine/os/mapping.h"
#include "engine/os/system.h"
#include "engine/transport/mapped_backend.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

/// A peer's pinned memory, mapped and pinned here too.
struct PinnedImport : ImportedMemory {
  PinnedImport(const os::Fd& file, std::uint64_t size, int device, bool writable) : mapping(file, size, true) {
    mapping.exclude_from_fork();
    mapping.prefault(0, size);
    pin = gpu().pin(device, mapping.data(), size);
    // Stores are forbidden only after pinning, because not every driver can pin read-only pages.
    if (!writable) mapping.forbid_stores();
  }

  os::Mapping mapping;
  std::shared_ptr<void> pin;
};

/// A peer's GPU memory, mapped here.
struct DeviceImport : ImportedMemory {
  explicit DeviceImport(std::unique_ptr<GpuImport> its_pieces) : pieces(std::move(its_pieces)) {}

  std::unique_ptr<GpuImport> pieces;
};

// Chooses the GPU that copies. Pinned memory belongs to no GPU, so it uses the owner's GPU if this process sees that.
int device_for(Place local, std::string_view owner_uuid) {
  if (local.on_gpu()) return local.device;
  const auto same = std::ranges::find(gpu().devices(), owner_uuid, &GpuInfo::uuid);
  return same != gpu().devices().end() ? same->index : std::max(gpu().prepared_device(), 0);
}

// Between GPUs that only PCIe joins, an atomic is a read and then a write, and another write may come between them.
bool has_native_atomics(int device, std::string_view owner_uuid) {
  const auto owner = std::ranges::find(gpu().devices(), owner_uuid, &GpuInfo::uuid);
  return owner != gpu().devices().end() && (owner->index == device || gpu().has_peer_atomics(device, owner->index));
}

KernelLink::Reach reach_of(const ImportRequest& request, int device, std::string_view owner_uuid) {
  if (!request.local.on_gpu() || request.remote.kind != MemoryKind::cuda) return KernelLink::Reach::host;
  const bool same = gpu().devices()[static_cast<std::size_t>(device)].uuid == owner_uuid;
  return same ? KernelLink::Reach::same_gpu : KernelLink::Reach::other_gpu;
}

// Fabric and legacy handles are plain bytes. The other kind is a descriptor, which only a local socket can carry.
bool works_without_local_socket(GpuSharing sharing, const PeerInfo& peer) {
  return sharing == GpuSharing::fabric || (sharing == GpuSharing::legacy && peer.same_kernel);
}

class CudaIpc final : public MappedBackend {
 public:
  explicit CudaIpc(const BackendContext& context) : MappedBackend("cuda_ipc"), context_(context) {}

  std::string unsuitable_reason(const ImportRequest& request) const override {
    const MemoryKind local = request.local.kind;
    const RemoteBuffer& remote = request.remote;
    if (local != MemoryKind::cuda && remote.kind != MemoryKind::cuda) return "neither memory is on a GPU";
    if (local == MemoryKind::host || remote.kind == MemoryKind::host)
      return "a GPU can't reach host memory that isn't pinned";
    if (!remote.lent || !(request.peer.local || works_without_local_socket(remote.sharing, request.peer)))
      return "the peer's memory has no handle that works from here";
    if (!remote.mappable && !request.peer.same_process) return "the peer's pinned memory isn't from allocate()";
    return {};
  }

  bool takes_any_memory() const override { return false; }

  bool maps_remotely(const Buffer& buffer, const PeerInfo& peer) const override {
    return works_without_local_socket(buffer.range.sharing, peer);
  }

  MemoryHandle export_memory(const Buffer& buffer, const ExportRequest& request) override {
    MemoryHandle memory_handle;
    Writer out;
    const bool on_gpu = buffer.place.on_gpu();
    out.text(on_gpu ? gpu().devices()[static_cast<std::size_t>(buffer.place.device)].uuid : "");
    if (request.peer.same_process) {
      out.put(buffer.origin());
    } else if (buffer.file) {
      memory_handle.descriptors.push_back(buffer.file->duplicate());
    } else if (on_gpu) {
      write_gpu_handles(buffer.range, request, out, memory_handle.descriptors);
    }
    memory_handle.bytes = out.take();
    return memory_handle;
  }

  std::optional<Route> import_memory(ImportRequest& request, const MemoryHandle& memory_handle) override {
    Reader in(memory_handle.bytes);
    const RemoteBuffer& remote = request.remote;
    const std::string_view owner_uuid = in.text(limits::kNameBytes);
    const int device = device_for(request.local, owner_uuid);
    gpu().prepare(device);
    Route route{.link = link(device, reach_of(request, device, owner_uuid))};
    route.native_atomics = has_native_atomics(device, owner_uuid);

    if (request.peer.same_process) {
      route.address = in.get<std::uint64_t>();
      if (remote.kind == MemoryKind::cuda) gpu().allow_access(device, {route.address, remote.size, remote.device});
    } else if (remote.kind == MemoryKind::pinned) {
      if (memory_handle.descriptors.empty()) throw Malformed("the shared memory is missing");
      const auto pinned =
          std::make_shared<PinnedImport>(memory_handle.descriptors[0], remote.size, device, remote.writable);
      route.address = os::address_of(pinned->mapping.data());
      route.memory = pinned;
    } else {
      if (!request.partial)
        request.partial =
            std::make_shared<DeviceImport>(gpu().import(device, remote.sharing, remote.size, remote.writable));
      auto& import = *static_cast<DeviceImport&>(*request.partial).pieces;
      read_gpu_handles(in, memory_handle.descriptors, import);
      request.position = import.mapped_bytes();
      if (request.position < remote.size) return {};
      route.address = import.address();
      route.memory = std::move(request.partial);
    }
    return route;
  }

  void stop() override {
    for (const auto& [key, link] : links_) link->clear();
  }

 private:
  /// Writes the handles of the range's pieces from the request's position on, as many as one frame can carry
  /// descriptors for.
  static void write_gpu_handles(const GpuRange& range, const ExportRequest& request, Writer& out,
                                std::vector<os::Fd>& descriptors) {
    std::uint64_t position = request.position;
    for (std::size_t count = 0; count < os::kMaxDescriptorsPerSend && position < range.size; ++count) {
      const GpuHandle handle = gpu().share(range, position, request.peer.local);
      if (handle.descriptor >= 0) descriptors.emplace_back(handle.descriptor, "share GPU memory");
      out.flag(true).put(handle.size).put(handle.bytes);
      position += handle.size;
    }
    out.flag(false);
  }

  static void read_gpu_handles(Reader& in, std::span<const os::Fd> descriptors, GpuImport& import) {
    if (!in.flag()) throw Malformed("the GPU memory's handles are missing");
    do {
      GpuHandle handle{in.get<std::uint64_t>(), in.get<decltype(GpuHandle::bytes)>()};
      if (!descriptors.empty()) {
        handle.descriptor = descriptors.front().get();
        descriptors = descriptors.subspan(1);
      }
      import.add(handle);
    } while (in.flag());
  }

  /// All peers share the links.
  KernelLink* link(int device, KernelLink::Reach reach) {
    const std::scoped_lock lock(mutex_);
    std::unique_ptr<KernelLink>& link = links_[{device, reach}];
    if (!link) link = std::make_unique<KernelLink>(context_, device, reach);
    return link.get();
  }

  BackendContext context_;
  std::mutex mutex_;  ///< Guards `links_`.
  std::map<std::pair<int, KernelLink::Reach>, std::unique_ptr<KernelLink>> links_;
};

}  // namespace

std::string cuda_ipc_unavailable_reason(const Settings& /*settings*/, bool thorough) {
  return gpu_unavailable_reason(thorough);
}

std::unique_ptr<Backend> make_cuda_ipc(const BackendContext& context) { return std::make_unique<CudaIpc>(context); }

}  // namespace crossdock

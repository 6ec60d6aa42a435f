#include "backends/shm/shm.h"

#include <sys/uio.h>

#include "backends/shm/copy_link.h"
#include "backends/shm/ring.h"
#include "engine/os/mapping.h"
#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/stream/stream_backend.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kPrefaultStepBytes = 32 << 20;

// Faults the mapping's pages in, a step at a time. A large mapping takes seconds, and transfers can start meanwhile.
void prefault(os::Executor& blocking_pool, const std::shared_ptr<os::Mapping>& mapping) {
  std::make_shared<os::FunctionTask>(blocking_pool, [weak = std::weak_ptr(mapping), done = std::uint64_t{0}]() mutable {
    const std::shared_ptr<os::Mapping> mapped = weak.lock();
    if (!mapped || done >= mapped->size()) return os::Next::finished();
    mapped->prefault(std::exchange(done, done + kPrefaultStepBytes), kPrefaultStepBytes);
    return os::Next::again();
  })->wake();
}

struct ImportedMapping : ImportedMemory {
  ImportedMapping(const os::Fd& file, std::uint64_t size, bool writable) : mapping(file, size, writable) {}

  os::Mapping mapping;
};

/// Carries, through rings in shared memory, what can't be copied directly.
class RingBackend final : public StreamBackend {
 public:
  RingBackend() : StreamBackend("shm", {.path = "ring"}) {}

  std::unique_ptr<Stream> dial(const PeerInfo& /*peer*/, const Greeting& greeting) override {
    return dial_ring(greeting);
  }

  std::unique_ptr<Stream> accept(const PeerInfo& /*peer*/, FramedStream socket,
                                 std::span<const os::Fd> descriptors) override {
    if (descriptors.empty()) throw Malformed("the ring is missing");
    return accept_ring(socket.release_socket(), descriptors[0]);
  }
};

class Shm final : public MappedBackend {
 public:
  explicit Shm(const BackendContext& context)
      : MappedBackend("shm"),
        context_(context),
        mapped_(context, CopyLink::Method::mapped),
        cross_memory_(context, CopyLink::Method::cross_memory) {}

  std::string unreachable_reason(const PeerInfo& peer) const override {
    return peer.local ? "" : "the peer is on another host, or in another network namespace";
  }

  bool can_import(const ImportRequest& request) const override {
    return request.remote.lent && !request.local.on_gpu() && request.remote.kind != MemoryKind::cuda;
  }

  MemoryHandle export_memory(const Buffer& buffer, const ExportRequest& request) override {
    const PeerInfo& peer = request.peer;
    Writer out;
    out.put(peer.same_process ? buffer.origin() : 0).flag(context_.settings.shm_cross_memory);
    MemoryHandle handle{out.put(os::address_of(&nonce_)).put(nonce_).take()};
    if (buffer.file && !peer.same_process) {
      handle.descriptors.push_back(request.writable ? buffer.file->duplicate() : os::read_only_copy(*buffer.file));
    }
    return handle;
  }

  std::optional<Route> import_memory(ImportRequest& request, const MemoryHandle& handle) override {
    Reader in(handle.bytes);
    const auto origin = in.get<std::uint64_t>();
    if (request.peer.same_process) return Route{.link = &mapped_, .address = origin};
    if (!request.remote.mappable) {
      const std::string reason = cross_memory_unavailable_reason(request.peer.pid, in);
      return reason.empty() ? Route{.link = &cross_memory_} : Route{.fallback_reason = reason};
    }
    if (handle.descriptors.empty()) throw Malformed("the shared memory is missing");
    const auto imported =
        std::make_shared<ImportedMapping>(handle.descriptors[0], request.remote.size, request.remote.writable);
    imported->mapping.exclude_from_fork();
    prefault(context_.blocking_pool, {imported, &imported->mapping});
    return Route{.link = &mapped_, .address = os::address_of(imported->mapping.data()), .memory = imported};
  }

  Messaging* messaging() override { return &ring_; }

  void stop() override {
    mapped_.clear();
    cross_memory_.clear();
  }

 private:
  /// Tries cross-memory calls on the owner's nonce, whose address and value are the rest of the handle.
  std::string cross_memory_unavailable_reason(pid_t pid, Reader& in) const {
    if (!in.flag() || !context_.settings.shm_cross_memory)
      return "cross-memory calls are off: CROSSDOCK_SHM_CROSS_MEMORY";
    if (pid == 0) return "cross-memory calls can't name a process in another pid namespace";
    std::uint64_t seen = 0;
    const iovec here{&seen, sizeof seen};
    const iovec there{os::pointer(in.get<std::uint64_t>()), sizeof seen};
    if (process_vm_readv(pid, &here, 1, &there, 1, 0) != sizeof seen ||
        process_vm_writev(pid, &here, 0, &there, 0, 0) != 0) {
      const os::SystemError error("use cross-memory calls");
      return fmt::format("{}; see kernel.yama.ptrace_scope and CAP_SYS_PTRACE, or use memory from allocate()",
                         error.what());
    }
    return seen == in.get<std::uint64_t>() ? "" : "cross-memory calls reach another process";
  }

  BackendContext context_;
  CopyLink mapped_;
  CopyLink cross_memory_;
  RingBackend ring_;
  /// A holder reads this word to check that its cross-memory calls reach this process.
  const std::uint64_t nonce_ = os::random<std::uint64_t>();
};

}  // namespace

std::unique_ptr<Backend> make_shm(const BackendContext& context) { return std::make_unique<Shm>(context); }

}  // namespace crossdock

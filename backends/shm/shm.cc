#include "backends/shm/shm.h"

#include <sys/uio.h>

#include "backends/shm/copy_link.h"
#include "backends/shm/ring.h"
#include "engine/os/mapping.h"
#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kPrefaultStep = 32 << 20;

// In the background and in steps: a large pool takes seconds, and transfers can start meanwhile.
void prefault(os::Executor& blocking_pool, const std::shared_ptr<os::Mapping>& mapping) {
  std::make_shared<os::FunctionTask>(blocking_pool, [weak = std::weak_ptr(mapping), done = std::uint64_t{0}]() mutable {
    const std::shared_ptr<os::Mapping> mapped = weak.lock();
    if (!mapped || done >= mapped->size()) return os::Next::finished();
    mapped->prefault(std::exchange(done, done + kPrefaultStep), kPrefaultStep);
    return os::Next::again();
  })->wake();
}

class Shm final : public Backend {
 public:
  explicit Shm(const BackendContext& context)
      : Backend("shm"),
        context_(context),
        mapped_(context, "mapped", copy_mapped, true),
        cross_memory_(context, "cross-memory", copy_across_processes, false) {}

  std::string peer_obstacle(const PeerInfo& peer) const override {
    return peer.local ? "" : "the peer is on another host, or in another network namespace";
  }

  bool needs_offer(const ImportRequest& request) const override {
    return request.remote.lent && !request.local.on_gpu() && request.remote.kind != MemoryKind::cuda;
  }

  MemoryHandle offer(const Buffer& buffer, const ExportRequest& request) override {
    const PeerInfo& peer = request.peer;
    Writer out;
    out.put(peer.same_process ? buffer.origin() : 0).flag(context_.settings.shm_cross_memory);
    MemoryHandle offer{out.put(os::address_of(&nonce_)).put(nonce_).take()};
    if (buffer.file && !peer.same_process) {
      offer.descriptors.push_back(request.writable ? buffer.file->duplicate() : os::read_only_copy(*buffer.file));
    }
    return offer;
  }

  std::optional<Route> reach(ImportRequest& request, const MemoryHandle& offer) override {
    Reader in(offer.bytes);
    const auto origin = in.get<std::uint64_t>();
    if (request.peer.same_process) return Route{.link = &mapped_, .address = origin};
    if (!request.remote.mappable) {
      const std::string obstacle = cross_memory_obstacle(request.peer.pid, in);
      return obstacle.empty() ? Route{.link = &cross_memory_} : Route{.detour = obstacle};
    }
    if (offer.descriptors.empty()) throw Malformed("the shared memory is missing");
    const auto mapping =
        std::make_shared<os::Mapping>(offer.descriptors[0], request.remote.size, request.remote.writable);
    mapping->hide_from_children();
    prefault(context_.blocking_pool, mapping);
    return Route{.link = &mapped_, .address = os::address_of(mapping->data()), .mapping = mapping};
  }

  std::string_view stream_path() const override { return "ring"; }

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    return dial_ring(peer.local_address, greeting(1));
  }

  std::unique_ptr<Stream> accept(const PeerInfo& /*peer*/, os::Fd socket,
                                 std::span<const os::Fd> descriptors) override {
    if (descriptors.empty()) throw Malformed("the ring is missing");
    return accept_ring(std::move(socket), descriptors[0]);
  }

  void clear() override {
    mapped_.clear();
    cross_memory_.clear();
  }

 private:
  std::string cross_memory_obstacle(pid_t pid, Reader& in) const {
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
  const std::uint64_t nonce_ = os::random<std::uint64_t>();
};

}  // namespace

std::unique_ptr<Backend> make_shm(const BackendContext& context) { return std::make_unique<Shm>(context); }

}  // namespace crossdock

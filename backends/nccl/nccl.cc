#include "backends/nccl/nccl.h"

#include <sys/epoll.h>

#include <map>

#include "backends/nccl/pair_communicator.h"
#include "engine/os/system.h"
#include "engine/stream/stream_backend.h"

namespace crossdock {
namespace {

using nccl::PairCommunicator;
using nccl::Purpose;
using nccl::StagingQueue;

/// The communicator of each peer. Thread-safe.
class Communicators {
 public:
  explicit Communicators(const BackendContext& context)
      : context_(context), limit_(context.settings.nccl_communicators) {}

  /// Null if there is none that works.
  std::shared_ptr<StagingQueue> find(Incarnation peer) {
    const std::scoped_lock lock(mutex_);
    const PairCommunicator* communicator = working(peer);
    return communicator ? communicator->staging_queue() : nullptr;
  }

  std::shared_ptr<StagingQueue> find_or_dial(const PeerInfo& peer, const std::string& greeting) {
    const std::scoped_lock lock(mutex_);
    if (const PairCommunicator* communicator = working(peer.incarnation)) return communicator->staging_queue();
    return add(peer.incarnation, Rendezvous(peer.address.dial(), greeting), true);
  }

  /// If both sides dial at once, the lesser incarnation's stands. Otherwise a peer dials only when it has lost the
  /// last.
  void accept(Incarnation peer, Rendezvous socket) {
    const std::scoped_lock lock(mutex_);
    if (const PairCommunicator* old = working(peer)) {
      if (old->dialled() && context_.incarnation < peer && !old->staging_queue()->ready()) return;
      old->staging_queue()->close({Fault::failed, "the peer has made another communicator"});
    }
    add(peer, std::move(socket), false);
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [peer, communicator] : all_)
      communicator->staging_queue()->close({Fault::cancelled, "the endpoint was closed"});
    all_.clear();
  }

 private:
  const PairCommunicator* working(Incarnation peer) {
    std::erase_if(all_, [](const auto& entry) { return entry.second->ended(); });
    for (auto [at, end] = all_.equal_range(peer); at != end; ++at) {
      if (!at->second->staging_queue()->closed()) return at->second.get();
    }
    return nullptr;
  }

  std::shared_ptr<StagingQueue> add(Incarnation peer, Rendezvous socket, bool dialled) {
    return all_.emplace(peer, std::make_unique<PairCommunicator>(context_, limit_, std::move(socket), dialled))
        ->second->staging_queue();
  }

  BackendContext context_;
  nccl::CommunicatorLimit limit_;
  std::mutex mutex_;
  std::multimap<Incarnation, std::unique_ptr<PairCommunicator>> all_;
};

/// A socket for the heads of messages. It carries none until both ends have a window at the communicator's
/// staging_queue.
class HeadStream : public Stream {
 public:
  ~HeadStream() override {
    if (socket_) staging_queue_->forget_socket(socket_);
  }

  std::size_t send(std::span<const iovec> data) final { return ready() ? os::send(socket_, data) : 0; }
  std::size_t receive(std::span<const iovec> room) final { return ready() ? os::receive(socket_, room) : 0; }
  GpuSideChannel* side_channel() final { return &door_; }

  os::Next await(bool sending, bool receiving) final {
    if (ready()) return {.fd = socket_.get(), .events = (sending ? EPOLLOUT : 0U) | (receiving ? EPOLLIN : 0U)};
    if (!rendezvous_ || staging_queue_) return os::Next::at(Clock::now() + 1ms);
    return {.fd = rendezvous_->fd(), .events = rendezvous_->events()};
  }

 protected:
  /// Returns whether the handshake is over.
  virtual bool shake_hands() = 0;

  std::optional<Rendezvous> rendezvous_;
  std::shared_ptr<StagingQueue> staging_queue_;
  std::unique_ptr<GpuSideChannel> window_;

 private:
  /// Has no buffer to give until the handshake is over.
  struct Door final : GpuSideChannel {
    explicit Door(HeadStream& its_stream) : stream(its_stream) {}

    StagingBuffer take(int device) override { return stream.socket_ ? stream.window_->take(device) : nullptr; }
    void send(StagingBuffer buffer, std::uint64_t nbytes) override { stream.window_->send(std::move(buffer), nbytes); }
    StagingBuffer receive(std::uint64_t nbytes, int device) override { return stream.window_->receive(nbytes, device); }

    HeadStream& stream;
  };

  bool ready() {
    if (socket_) staging_queue_->require_not_closed();
    if (!socket_ && shake_hands()) {
      socket_ = rendezvous_->release();
      staging_queue_->watch_socket(socket_);
    }
    return static_cast<bool>(socket_);
  }

  os::Fd socket_;
  Door door_{*this};
};

class DialledStream final : public HeadStream {
 public:
  DialledStream(Communicators& communicators, PeerInfo peer, std::string greeting)
      : communicators_(communicators), peer_(std::move(peer)), greeting_(std::move(greeting)) {
    staging_queue_ = communicators_.find_or_dial(peer_, greeting_);
  }

 private:
  bool shake_hands() override {
    if (!rendezvous_) {
      // Ours may have given way to the peer's.
      if (const auto current = communicators_.find(peer_.incarnation)) staging_queue_ = current;
      if (!staging_queue_->ready()) return false;
      const auto connection = os::random<std::uint64_t>();
      window_ = staging_queue_->courier_for(connection);
      rendezvous_.emplace(peer_.address.dial(), greeting_);
      rendezvous_->send(Writer().put(Purpose::connection).put(connection).bytes());
    }
    return rendezvous_->receive().has_value();
  }

  Communicators& communicators_;
  PeerInfo peer_;
  std::string greeting_;
};

class AcceptedStream final : public HeadStream {
 public:
  AcceptedStream(Communicators& communicators, Incarnation peer, os::Fd socket)
      : communicators_(communicators), peer_(peer) {
    rendezvous_.emplace(std::move(socket));
  }

 private:
  bool shake_hands() override {
    const std::optional<std::string> card = rendezvous_->receive();
    if (!card) return false;
    Reader in(*card);
    if (in.choice(Purpose::communicator, Purpose::connection) == Purpose::communicator) {
      communicators_.accept(peer_, std::move(*rendezvous_));
      throw Error(Fault::cancelled, "its socket serves a communicator now");
    }
    staging_queue_ = communicators_.find(peer_);
    if (!staging_queue_) throw Error(Fault::failed, "its communicator has gone");
    window_ = staging_queue_->courier_for(in.get<std::uint64_t>());
    rendezvous_->send("");
    return true;
  }

  Communicators& communicators_;
  Incarnation peer_;
};

class Nccl final : public StreamBackend {
 public:
  explicit Nccl(const BackendContext& context)
      : StreamBackend("nccl", {.path = "packed", .bulk_streams = 2, .attempts = 3, .may_stall = true}),
        communicators_(context),
        own_(context.incarnation) {}

  std::string unreachable_reason(const PeerInfo& peer) const override {
    return peer.same_process || peer.incarnation == own_ ? "the peer is this process" : "";
  }
  std::string unsuitable_reason(const ImportRequest& request) const override {
    return request.local.on_gpu() && request.remote.kind == MemoryKind::cuda
               ? ""
               : "it carries only GPU memory to GPU memory";
  }
  bool takes_any_memory() const override { return false; }

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    return std::make_unique<DialledStream>(communicators_, peer, greeting(0));
  }

  std::unique_ptr<Stream> accept(const PeerInfo& peer, os::Fd socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return std::make_unique<AcceptedStream>(communicators_, peer.incarnation, std::move(socket));
  }

  void stop() override { communicators_.clear(); }

 private:
  Communicators communicators_;
  Incarnation own_;
};

}  // namespace

std::string nccl_obstacle(const Settings& /*settings*/, bool thorough) {
  const std::string obstacle = gpu_unavailable_reason(thorough);
  return obstacle.empty() ? nccl::library_obstacle(thorough) : obstacle;
}

std::unique_ptr<Backend> make_nccl(const BackendContext& context) {
  // NCCL chooses its interfaces once for the whole process, by its own variables, and no call can narrow them.
  if (!context.settings.asks_for("nccl")) {
    throw Error(Fault::no_route, "NCCL opens ports outside `listen`, so it is used only if `transports` names it");
  }
  return std::make_unique<Nccl>(context);
}

}  // namespace crossdock

#include "backends/nccl/nccl.h"

#include <sys/epoll.h>

#include <map>

#include "backends/cuda_ipc/cuda_ipc.h"
#include "backends/nccl/conduit.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

using nccl::Conduit;
using nccl::Mailroom;
using nccl::Purpose;

/// The conduit of each peer. Thread-safe.
class Conduits {
 public:
  explicit Conduits(const BackendContext& context) : context_(context), limit_(context.settings.nccl_communicators) {}

  /// Null if there is none that works.
  std::shared_ptr<Mailroom> find(Incarnation peer) {
    const std::scoped_lock lock(mutex_);
    const Conduit* conduit = working(peer);
    return conduit ? conduit->mailroom() : nullptr;
  }

  std::shared_ptr<Mailroom> find_or_dial(const Acquaintance& peer, const std::string& greeting) {
    const std::scoped_lock lock(mutex_);
    if (const Conduit* conduit = working(peer.incarnation)) return conduit->mailroom();
    return add(peer.incarnation, Rendezvous(peer.address.dial(), greeting), true);
  }

  /// If both sides dial at once, the lesser incarnation's stands. Otherwise a peer dials only when it has lost the
  /// last.
  void accept(Incarnation peer, Rendezvous socket) {
    const std::scoped_lock lock(mutex_);
    if (const Conduit* old = working(peer)) {
      if (old->dialled() && context_.incarnation < peer && !old->mailroom()->ready()) return;
      old->mailroom()->close({Fault::failed, "the peer has made another communicator"});
    }
    add(peer, std::move(socket), false);
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [peer, conduit] : all_) conduit->mailroom()->close({Fault::cancelled, "the endpoint was closed"});
    all_.clear();
  }

 private:
  const Conduit* working(Incarnation peer) {
    std::erase_if(all_, [](const auto& entry) { return entry.second->ended(); });
    for (auto [at, end] = all_.equal_range(peer); at != end; ++at) {
      if (!at->second->mailroom()->closed()) return at->second.get();
    }
    return nullptr;
  }

  std::shared_ptr<Mailroom> add(Incarnation peer, Rendezvous socket, bool dialled) {
    return all_.emplace(peer, std::make_unique<Conduit>(context_, limit_, std::move(socket), dialled))
        ->second->mailroom();
  }

  BackendContext context_;
  nccl::CommunicatorLimit limit_;
  std::mutex mutex_;
  std::multimap<Incarnation, std::unique_ptr<Conduit>> all_;
};

/// A socket for the heads of messages. It carries none until both ends have a window at the conduit's mailroom.
class HeadStream : public Stream {
 public:
  ~HeadStream() override {
    if (socket_) mailroom_->forget_socket(socket_);
  }

  std::size_t send(std::span<const iovec> data) final { return ready() ? os::send(socket_, data) : 0; }
  std::size_t receive(std::span<const iovec> room) final { return ready() ? os::receive(socket_, room) : 0; }
  Courier* courier() final { return &door_; }

  os::Next await(bool sending, bool receiving) final {
    if (ready()) return {.fd = socket_.get(), .events = (sending ? EPOLLOUT : 0U) | (receiving ? EPOLLIN : 0U)};
    if (!rendezvous_ || mailroom_) return os::Next::at(Clock::now() + 1ms);
    return {.fd = rendezvous_->fd(), .events = rendezvous_->events()};
  }

 protected:
  /// Returns whether the handshake is over.
  virtual bool shake_hands() = 0;

  std::optional<Rendezvous> rendezvous_;
  std::shared_ptr<Mailroom> mailroom_;
  std::unique_ptr<Courier> window_;

 private:
  /// Has no parcel to give until the handshake is over.
  struct Door final : Courier {
    explicit Door(HeadStream& its_stream) : stream(its_stream) {}

    Parcel take(int device) override { return stream.socket_ ? stream.window_->take(device) : nullptr; }
    void send(Parcel parcel, std::uint64_t nbytes) override { stream.window_->send(std::move(parcel), nbytes); }
    Parcel receive(std::uint64_t nbytes, int device) override { return stream.window_->receive(nbytes, device); }

    HeadStream& stream;
  };

  bool ready() {
    if (socket_) mailroom_->require_not_closed();
    if (!socket_ && shake_hands()) {
      socket_ = rendezvous_->release();
      mailroom_->watch_socket(socket_);
    }
    return static_cast<bool>(socket_);
  }

  os::Fd socket_;
  Door door_{*this};
};

class DialledStream final : public HeadStream {
 public:
  DialledStream(Conduits& conduits, Acquaintance peer, std::string greeting)
      : conduits_(conduits), peer_(std::move(peer)), greeting_(std::move(greeting)) {
    mailroom_ = conduits_.find_or_dial(peer_, greeting_);
  }

 private:
  bool shake_hands() override {
    if (!rendezvous_) {
      // Ours may have given way to the peer's.
      if (const auto current = conduits_.find(peer_.incarnation)) mailroom_ = current;
      if (!mailroom_->ready()) return false;
      const auto lane = os::random<std::uint64_t>();
      window_ = mailroom_->courier_for(lane);
      rendezvous_.emplace(peer_.address.dial(), greeting_);
      rendezvous_->send(Writer().put(Purpose::lane).put(lane).bytes());
    }
    return rendezvous_->receive().has_value();
  }

  Conduits& conduits_;
  Acquaintance peer_;
  std::string greeting_;
};

class AcceptedStream final : public HeadStream {
 public:
  AcceptedStream(Conduits& conduits, Incarnation peer, os::Fd socket) : conduits_(conduits), peer_(peer) {
    rendezvous_.emplace(std::move(socket));
  }

 private:
  bool shake_hands() override {
    const std::optional<std::string> card = rendezvous_->receive();
    if (!card) return false;
    Reader in(*card);
    if (in.choice(Purpose::conduit, Purpose::lane) == Purpose::conduit) {
      conduits_.accept(peer_, std::move(*rendezvous_));
      throw Error(Fault::cancelled, "its socket serves a communicator now");
    }
    mailroom_ = conduits_.find(peer_);
    if (!mailroom_) throw Error(Fault::failed, "its communicator has gone");
    window_ = mailroom_->courier_for(in.get<std::uint64_t>());
    rendezvous_->send("");
    return true;
  }

  Conduits& conduits_;
  Incarnation peer_;
};

class Nccl final : public Backend {
 public:
  explicit Nccl(const BackendContext& context) : Backend("nccl"), conduits_(context), own_(context.incarnation) {}

  std::string peer_obstacle(const Acquaintance& peer) const override {
    return peer.same_process || peer.incarnation == own_ ? "the peer is this process" : "";
  }
  std::string memory_obstacle(const Approach& approach) const override {
    return approach.local.on_gpu() && approach.remote.kind == MemoryKind::cuda
               ? ""
               : "it carries only GPU memory to GPU memory";
  }
  bool takes_any_memory() const override { return false; }

  std::string_view stream_path() const override { return "packed"; }
  unsigned bulk_streams() const override { return 2; }
  unsigned stream_attempts() const override { return 3; }
  bool may_stall() const override { return true; }

  std::unique_ptr<Stream> dial(const Acquaintance& peer, const Greeting& greeting) override {
    return std::make_unique<DialledStream>(conduits_, peer, greeting(0));
  }

  std::unique_ptr<Stream> accept(const Acquaintance& peer, os::Fd socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return std::make_unique<AcceptedStream>(conduits_, peer.incarnation, std::move(socket));
  }

  void stop() override { conduits_.clear(); }

 private:
  Conduits conduits_;
  Incarnation own_;
};

}  // namespace

std::string nccl_obstacle(const Settings& settings, bool thorough) {
  const std::string obstacle = cuda_ipc_obstacle(settings, thorough);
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

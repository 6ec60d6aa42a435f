#include "backends/nccl/nccl.h"

#include <map>

#include "backends/nccl/network.h"
#include "backends/nccl/pair_communicator.h"
#include "engine/os/system.h"
#include "engine/stream/stream_backend.h"

namespace crossdock {
namespace {

using nccl::PairCommunicator;
using nccl::SocketPurpose;
using nccl::StagingQueue;

/// The communicator of each peer. Streams reach a communicator only through its StagingQueue. Thread-safe.
///
/// Destroying a communicator waits for its thread, which calls the GPU driver, so that never happens under the lock.
class CommunicatorTable {
 public:
  explicit CommunicatorTable(const BackendContext& context)
      : context_(context), limit_(context.settings.nccl_communicators) {}

  /// Returns null if the peer has no communicator that works.
  std::shared_ptr<StagingQueue> find(Incarnation peer) {
    destroy_ended();
    const std::scoped_lock lock(mutex_);
    const PairCommunicator* communicator = find_working(peer);
    return communicator ? communicator->staging_queue() : nullptr;
  }

  std::shared_ptr<StagingQueue> find_or_dial(const PeerInfo& peer, const Greeting& greeting) {
    destroy_ended();
    const std::scoped_lock lock(mutex_);
    if (const PairCommunicator* communicator = find_working(peer.incarnation)) return communicator->staging_queue();
    return add(peer.incarnation, greeting.dial(), true);
  }

  /// If both sides dial at once, the communicator that the lesser incarnation dialled wins. In any other case the peer
  /// has dialled because it lost the old communicator, so the new one replaces it.
  void accept(Incarnation peer, FramedStream socket) {
    destroy_ended();
    const std::scoped_lock lock(mutex_);
    if (const PairCommunicator* old = find_working(peer)) {
      if (old->dialled() && context_.incarnation < peer && !old->staging_queue()->ready()) return;
      old->staging_queue()->close({Fault::failed, "the peer has made another communicator"});
    }
    add(peer, std::move(socket), false);
  }

  void clear() {
    Map all;
    {
      const std::scoped_lock lock(mutex_);
      all.swap(communicators_);
    }
    // Close them all before waiting for any, so that they abort in parallel.
    for (const auto& [peer, communicator] : all) {
      communicator->staging_queue()->close({Fault::cancelled, "the endpoint was closed"});
    }
  }

 private:
  /// A peer has several entries while its old communicators are being aborted.
  using Map = std::multimap<Incarnation, std::unique_ptr<PairCommunicator>>;

  void destroy_ended() {
    Map ended;  // Declared before the lock, so that it is destroyed after the unlock.
    const std::scoped_lock lock(mutex_);
    for (auto next = communicators_.begin(); next != communicators_.end();) {
      if (const auto entry = next++; entry->second->ended()) ended.insert(communicators_.extract(entry));
    }
  }

  const PairCommunicator* find_working(Incarnation peer) const {
    for (auto [at, end] = communicators_.equal_range(peer); at != end; ++at) {
      if (!at->second->staging_queue()->closed()) return at->second.get();
    }
    return nullptr;
  }

  std::shared_ptr<StagingQueue> add(Incarnation peer, FramedStream socket, bool dialled) {
    auto communicator = std::make_unique<PairCommunicator>(context_, limit_, std::move(socket), dialled);
    return communicators_.emplace(peer, std::move(communicator))->second->staging_queue();
  }

  BackendContext context_;
  nccl::CommunicatorLimit limit_;
  std::mutex mutex_;
  Map communicators_;
};

/// A socket for the headers of messages, whose data goes through the communicator. No header moves until a handshake
/// has shown that both ends have opened their side channels.
class HeaderStream : public Stream {
 public:
  ~HeaderStream() override {
    if (headers_) staging_queue_->forget_socket(*socket_);
  }

  std::size_t send(std::span<const iovec> data) final { return ready() ? headers_->send(data) : 0; }
  std::size_t receive(std::span<const iovec> buffers) final { return ready() ? headers_->receive(buffers) : 0; }
  GpuSideChannel* side_channel() final { return &deferred_side_channel_; }

  os::Next await(bool sending, bool receiving) final {
    if (ready()) return headers_->await(sending, receiving);
    // The dialler polls, since its communicator may become ready or fail at any time.
    if (!setup_ || staging_queue_) return os::Next::at(Clock::now() + 1ms);
    return setup_->await();
  }

 protected:
  /// Returns whether the handshake is over. By then it has set all three of the members below.
  virtual bool advance_handshake() = 0;

  std::optional<FramedStream> setup_;
  std::shared_ptr<StagingQueue> staging_queue_;
  std::unique_ptr<GpuSideChannel> side_channel_;

 private:
  /// Stands in for `side_channel_`, which doesn't exist at first. It has no free buffer until the handshake is over.
  struct DeferredSideChannel final : GpuSideChannel {
    explicit DeferredSideChannel(HeaderStream& its_stream) : stream(its_stream) {}

    StagingBuffer take(int device) override { return stream.headers_ ? stream.side_channel_->take(device) : nullptr; }
    void send(StagingBuffer buffer, std::uint64_t nbytes) override {
      stream.side_channel_->send(std::move(buffer), nbytes);
    }
    StagingBuffer receive(std::uint64_t nbytes, int device) override {
      return stream.side_channel_->receive(nbytes, device);
    }

    HeaderStream& stream;
  };

  bool ready() {
    if (headers_) staging_queue_->require_not_closed();
    if (!headers_ && advance_handshake()) {
      socket_ = &setup_->socket();
      headers_ = setup_->release();
      staging_queue_->watch_socket(*socket_);
    }
    return headers_ != nullptr;
  }

  std::unique_ptr<Stream> headers_;  ///< Takes the encrypted socket over from `setup_`.
  const os::Fd* socket_ = nullptr;   ///< It belongs to `headers_`.
  DeferredSideChannel deferred_side_channel_{*this};
};

/// The holder's end. It waits for the communicator to be ready, and only then dials a socket of its own.
class DialledStream final : public HeaderStream {
 public:
  DialledStream(CommunicatorTable& communicators, PeerInfo peer, Greeting greeting)
      : communicators_(communicators), peer_(std::move(peer)), greeting_(std::move(greeting)) {
    staging_queue_ = communicators_.find_or_dial(peer_, greeting_);
  }

 private:
  bool advance_handshake() override {
    if (!setup_) {
      // The communicator that this side dialled may have been replaced by one that the peer dialled.
      if (const auto current = communicators_.find(peer_.incarnation)) staging_queue_ = current;
      if (!staging_queue_->ready()) return false;
      const auto connection_id = os::random<std::uint64_t>();
      side_channel_ = staging_queue_->open_side_channel(connection_id);
      setup_ = greeting_.dial();
      setup_->send_setup(Writer().put(SocketPurpose::connection).put(connection_id).bytes());
    }
    return setup_->receive_setup().has_value();
  }

  CommunicatorTable& communicators_;
  PeerInfo peer_;
  Greeting greeting_;
};

/// The owner's end. If the socket turns out to be for a new communicator, the stream hands the socket over and ends.
class AcceptedStream final : public HeaderStream {
 public:
  AcceptedStream(CommunicatorTable& communicators, Incarnation peer, FramedStream socket)
      : communicators_(communicators), peer_(peer) {
    setup_ = std::move(socket);
  }

 private:
  bool advance_handshake() override {
    const std::optional<std::string> body = setup_->receive_setup();
    if (!body) return false;
    Reader in(*body);
    if (in.choice(SocketPurpose::communicator, SocketPurpose::connection) == SocketPurpose::communicator) {
      communicators_.accept(peer_, std::move(*setup_));
      throw Error(Fault::cancelled, "its socket serves a communicator now");
    }
    staging_queue_ = communicators_.find(peer_);
    if (!staging_queue_) throw Error(Fault::failed, "its communicator has gone");
    side_channel_ = staging_queue_->open_side_channel(in.get<std::uint64_t>());
    setup_->send_setup("");
    return true;
  }

  CommunicatorTable& communicators_;
  Incarnation peer_;
};

class Nccl final : public StreamBackend {
 public:
  explicit Nccl(const BackendContext& context)
      : StreamBackend("nccl", {.path = "packed", .bulk_streams = 2, .attempts = 3, .may_stall = true}),
        communicators_(context),
        own_incarnation_(context.incarnation) {}

  std::string unreachable_reason(const PeerInfo& peer) const override {
    return peer.same_process || peer.incarnation == own_incarnation_ ? "the peer is this process" : "";
  }
  std::string unsuitable_reason(const ImportRequest& request) const override {
    return request.local.on_gpu() && request.remote.kind == MemoryKind::cuda
               ? ""
               : "it carries only GPU memory to GPU memory";
  }
  bool takes_any_memory() const override { return false; }
  std::string remark(const PeerInfo& /*peer*/) const override { return remark_; }

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    return std::make_unique<DialledStream>(communicators_, peer, greeting);
  }

  std::unique_ptr<Stream> accept(const PeerInfo& peer, FramedStream socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return std::make_unique<AcceptedStream>(communicators_, peer.incarnation, std::move(socket));
  }

  void stop() override { communicators_.clear(); }

 private:
  CommunicatorTable communicators_;
  Incarnation own_incarnation_;
  std::string remark_ = nccl::sockets_remark(os::Fabrics::find());
};

}  // namespace

std::string nccl_unavailable_reason(const Settings& /*settings*/, bool thorough) {
  const std::string reason = gpu_unavailable_reason(thorough);
  return reason.empty() ? nccl::library_unavailable_reason(thorough) : reason;
}

bool nccl_only_sockets(const Settings& /*settings*/) { return !nccl::sockets_remark(os::Fabrics::find()).empty(); }

std::unique_ptr<Backend> make_nccl(const BackendContext& context) {
  nccl::require_named(context.settings, os::Fabrics::find());
  return std::make_unique<Nccl>(context);
}

}  // namespace crossdock

#include "engine/stream/fabric_setup.h"

#include "engine/os/blocking_task.h"
#include "engine/os/poller.h"
#include "engine/transport/framed_stream.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxParameterBytes = 16 << 10;

/// Sets a FabricStream up in the background, and then forwards to it.
///
/// The dialler makes its end, sends its address, and connects to the address that comes back. The acceptor waits for
/// the dialler's address, and then makes its end, connects it and replies.
class ConnectingStream final : public Stream {
 public:
  /// Only the dialler has parameters.
  ConnectingStream(os::Executor& connect_pool, FramedStream socket, FabricStreamFactory factory,
                   std::optional<std::string> parameters)
      : connect_pool_(connect_pool), socket_(std::move(socket)), factory_(std::move(factory)), dialled_(parameters) {
    if (!parameters) return;
    task_ = os::BlockingTask::start(connect_pool_, [end = end_, make = factory_, text = std::move(*parameters)] {
      end->stream = make(text);
      end->unsent_setup = Writer().text(text).raw(end->stream->address()).take();
    });
  }

  ~ConnectingStream() override {
    connect_pool_.post([dropped = std::move(end_)] {});
  }

  std::size_t send(std::span<const iovec> data) override { return advance_setup() ? end_->stream->send(data) : 0; }

  std::size_t receive(std::span<const iovec> buffers) override {
    return advance_setup() ? end_->stream->receive(buffers) : 0;
  }

  os::Next await(bool sending, bool receiving) override {
    if (advance_setup()) {
      const os::Next next = end_->stream->await(sending, receiving);
      if (next.kind == os::Next::Kind::again) return next;
      // Reading the socket also throws if the other end has gone.
      if (socket_.receive_setup()) throw Malformed("a second setup frame");
      poller_.watch(next.fd, next.events);
    }
    if (task_) return os::Next::at(Clock::now() + 500us);
    const os::Next setup = socket_.await();
    if (setup.fd < 0) return setup;
    poller_.watch(setup.fd, setup.events);
    return {.fd = poller_.fd(), .events = EPOLLIN};
  }

 private:
  /// While `task_` runs, only that task touches this.
  struct LocalEnd {
    std::unique_ptr<FabricStream> stream;
    std::string unsent_setup;
  };

  /// Returns whether the stream is connected.
  bool advance_setup() {
    if (task_ && !finish_task()) return false;
    if (has_peer_address_) return true;
    std::optional<std::string> setup = socket_.receive_setup();
    if (!setup) return false;
    has_peer_address_ = true;
    task_ = os::BlockingTask::start(connect_pool_, [end = end_, make = factory_, theirs = std::move(*setup)] {
      if (end->stream) return end->stream->connect(theirs);
      Reader in(theirs);
      end->stream = make(in.text(kMaxParameterBytes));
      end->stream->connect(in.rest());
      end->unsent_setup = end->stream->address();
    });
    return false;
  }

  /// Returns false while the task runs. Throws what the task threw, and an acceptor tells the dialler first.
  bool finish_task() {
    try {
      if (!task_->done()) return false;
    } catch (const std::exception& error) {
      if (!dialled_) socket_.refuse_setup(as_error(error));
      throw;
    }
    task_.reset();
    if (!end_->unsent_setup.empty()) socket_.send_setup(std::exchange(end_->unsent_setup, {}));
    return true;
  }

  os::Executor& connect_pool_;
  FramedStream socket_;
  FabricStreamFactory factory_;
  bool dialled_;
  std::shared_ptr<LocalEnd> end_ = std::make_shared<LocalEnd>();
  std::shared_ptr<os::BlockingTask> task_;
  bool has_peer_address_ = false;
  os::Poller poller_;
};

}  // namespace

std::unique_ptr<Stream> dial_fabric(os::Executor& connect_pool, const Greeting& greeting, std::string parameters,
                                    FabricStreamFactory factory) {
  return std::make_unique<ConnectingStream>(connect_pool, greeting.dial(), std::move(factory), std::move(parameters));
}

std::unique_ptr<Stream> accept_fabric(os::Executor& connect_pool, FramedStream socket, FabricStreamFactory factory) {
  return std::make_unique<ConnectingStream>(connect_pool, std::move(socket), std::move(factory), std::nullopt);
}

}  // namespace crossdock

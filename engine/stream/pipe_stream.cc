#include "engine/stream/pipe_stream.h"

#include "engine/os/blocking_task.h"
#include "engine/os/poller.h"
#include "engine/transport/rendezvous.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxNoteBytes = 16 << 10;

/// The dialler makes its pipe, sends its card, and joins the answer. The other end does all that in one go.
class PipeStream final : public Stream {
 public:
  PipeStream(os::Executor& connect_pool, Rendezvous rendezvous, PipeMaker make, std::optional<std::string> note)
      : connect_pool_(connect_pool), rendezvous_(std::move(rendezvous)), make_(std::move(make)), dialled_(note) {
    if (!note) return;
    connecting_ = os::BlockingTask::start(connect_pool_, [end = end_, maker = make_, text = std::move(*note)] {
      end->pipe = maker(text);
      end->card = Writer().text(text).raw(end->pipe->card()).take();
    });
  }

  ~PipeStream() override {
    connect_pool_.post([dropped = std::move(end_)] {});
  }

  std::size_t send(std::span<const iovec> data) override { return join() ? end_->pipe->send(data) : 0; }
  std::size_t receive(std::span<const iovec> room) override { return join() ? end_->pipe->receive(room) : 0; }

  os::Next await(bool sending, bool receiving) override {
    if (join()) {
      const int events = end_->pipe->arm(sending, receiving);
      if (events < 0) return os::Next::again();
      if (rendezvous_.receive()) throw Malformed("a second card");
      poller_.watch(events, EPOLLIN);
    }
    if (connecting_) return os::Next::at(Clock::now() + 500us);
    poller_.watch(rendezvous_.fd(), rendezvous_.events());
    return {.fd = poller_.fd(), .events = EPOLLIN};
  }

 private:
  /// An task's alone, while there is one.
  struct End {
    std::unique_ptr<Pipe> pipe;
    std::string card;  ///< To be sent.
  };

  bool join() {
    if (connecting_ && !finish_errand()) return false;
    if (has_their_card_) return true;
    std::optional<std::string> card = rendezvous_.receive();
    if (!card) return false;
    has_their_card_ = true;
    connecting_ = os::BlockingTask::start(connect_pool_, [end = end_, make = make_, theirs = std::move(*card)] {
      if (end->pipe) return end->pipe->join(theirs);
      Reader in(theirs);
      end->pipe = make(in.text(kMaxNoteBytes));
      end->pipe->join(in.rest());
      end->card = end->pipe->card();
    });
    return false;
  }

  bool finish_errand() {
    try {
      if (!connecting_->done()) return false;
    } catch (const std::exception& error) {
      if (!dialled_) rendezvous_.refuse(as_error(error));
      throw;
    }
    connecting_.reset();
    if (!end_->card.empty()) rendezvous_.send(std::exchange(end_->card, {}));
    return true;
  }

  os::Executor& connect_pool_;
  Rendezvous rendezvous_;
  PipeMaker make_;
  bool dialled_;
  std::shared_ptr<End> end_ = std::make_shared<End>();
  std::shared_ptr<os::BlockingTask> connecting_;
  bool has_their_card_ = false;
  os::Poller poller_;
};

}  // namespace

std::unique_ptr<Stream> dial_pipe(os::Executor& connect_pool, const PeerInfo& peer, const Greeting& greeting,
                                  std::string note, PipeMaker make) {
  return std::make_unique<PipeStream>(connect_pool, Rendezvous(peer.address.dial(), greeting(0)), std::move(make),
                                      std::move(note));
}

std::unique_ptr<Stream> accept_pipe(os::Executor& connect_pool, os::Fd socket, PipeMaker make) {
  return std::make_unique<PipeStream>(connect_pool, Rendezvous(std::move(socket)), std::move(make), std::nullopt);
}

}  // namespace crossdock

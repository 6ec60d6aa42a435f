#include "engine/core/messages/pipe_stream.h"

#include "engine/core/messages/rendezvous.h"
#include "engine/os/poller.h"

namespace crossdock {
namespace {

using Maker = std::function<std::unique_ptr<Pipe>(std::string_view)>;

constexpr std::size_t kMaxNoteBytes = 16 << 10;

template <class Make>
std::unique_ptr<Pipe> make_or_give_up(const Make& make) {
  try {
    return make();
  } catch (const std::exception& error) {
    throw Error(Fault::no_route, error.what());
  }
}

class PipeStream final : public Stream {
 public:
  PipeStream(Rendezvous rendezvous, std::unique_ptr<Pipe> pipe, Maker make)
      : rendezvous_(std::move(rendezvous)), pipe_(std::move(pipe)), make_(std::move(make)) {}

  std::size_t send(std::span<const iovec> data) override { return join() ? pipe_->send(data) : 0; }
  std::size_t receive(std::span<const iovec> room) override { return join() ? pipe_->receive(room) : 0; }

  os::Next await(bool sending, bool receiving) override {
    if (join()) {
      const int events = pipe_->arm(sending, receiving);
      if (events < 0) return os::Next::again();
      if (rendezvous_.receive()) throw Malformed("a second card");
      poller_.watch(events, EPOLLIN);
    }
    poller_.watch(rendezvous_.fd(), rendezvous_.events());
    return {.fd = poller_.fd(), .events = EPOLLIN};
  }

 private:
  bool join() {
    if (joined_) return true;
    const std::optional<std::string> card = rendezvous_.receive();
    if (card) make_ ? answer(*card) : pipe_->join(*card);
    return joined_ = card.has_value();
  }

  void answer(std::string_view card) {
    try {
      Reader in(card);
      const std::string_view note = in.text(kMaxNoteBytes);
      pipe_ = make_or_give_up([&] { return make_(note); });
      pipe_->join(in.rest());
    } catch (const std::exception& error) {
      rendezvous_.refuse(as_error(error));
      throw;
    }
    rendezvous_.send(pipe_->card());
  }

  Rendezvous rendezvous_;
  std::unique_ptr<Pipe> pipe_;
  Maker make_;
  os::Poller poller_;
  bool joined_ = false;
};

}  // namespace

std::unique_ptr<Stream> dial_pipe(const Acquaintance& peer, const Greeting& greeting, std::string_view note,
                                  const std::function<std::unique_ptr<Pipe>()>& make) {
  std::unique_ptr<Pipe> pipe = make_or_give_up(make);
  Rendezvous rendezvous(peer.address.dial(), greeting(0));
  rendezvous.send(Writer().text(note).raw(pipe->card()).bytes());
  return std::make_unique<PipeStream>(std::move(rendezvous), std::move(pipe), nullptr);
}

std::unique_ptr<Stream> accept_pipe(os::Fd socket, Maker make) {
  return std::make_unique<PipeStream>(Rendezvous(std::move(socket)), nullptr, std::move(make));
}

}  // namespace crossdock

#include "backends/nccl/conduit.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "engine/core/messages/frames.h"
#include "engine/os/text.h"

namespace crossdock::nccl {
namespace {

// The second is agreed on and queued while the first runs.
constexpr std::size_t kRoundsAhead = 2;
// Loading NCCL's kernels and finding its network can take longer than a short timeout.
constexpr Duration kLeastPatienceToStart = 60s;

}  // namespace

Conduit::Conduit(const BackendContext& context, CommunicatorLimit& limit, Rendezvous socket, bool dialled)
    : context_(context),
      limit_(limit),
      dialled_(dialled),
      socket_(std::move(socket)),
      thread_(os::start_thread("crossdock-nccl", [this] { live(); })) {}

Conduit::~Conduit() {
  mailroom_->close({Fault::cancelled, "its communicator was given up"});
  thread_.join();
}

void Conduit::live() {
  std::shared_ptr<void> bound;
  try {
    if (!started_gpu() || gpu().prepared_device() < 0) throw Error(Fault::no_route, "it has no GPU memory");
    device_ = gpu().prepared_device();
    bound = gpu().bind_thread(device_);
    run();
  } catch (const std::exception& error) {
    mailroom_->close(as_error(error));
    if (!dialled_ && as_error(error).fault() == Fault::no_route) socket_->refuse(as_error(error));
  }
  socket_.reset();
  communicator_.reset();
  // The abort has ended its kernels, so their parcels can go.
  rounds_.clear();
  ours_.clear();
  theirs_.clear();
  stream_.reset();
  ended_ = true;
}

void Conduit::run() {
  limit_.add(mailroom_);
  limit_.enforce(Clock::now());
  join();
  for (;;) {
    listen();
    collect();
    announce();
    launch();
    sleep(!ours_.empty() || !theirs_.empty() || !rounds_.empty());
  }
}

void Conduit::join() {
  // An id costs its maker a thread until both ranks have come, so all else that can fail comes first.
  load_library();
  // Freeing waits for the device, and a lane may be the last to hold it.
  auto memory = std::make_shared<std::shared_ptr<void>>(gpu().allocate(device_, Mailroom::bytes_needed()));
  mailroom_->stock(device_, {memory->get(), [&chores = context_.chores, memory](void*) mutable {
                               chores.post([kept = std::move(memory)] {});
                             }});
  stream_ = gpu().make_stream(device_);

  UniqueId id{};
  if (dialled_) {
    socket_->send(Writer().put(Purpose::conduit).bytes());
    std::optional<std::string> card;
    while (!(card = socket_->receive())) sleep(true);
    Reader in(*card);
    in.choice(Word::id, Word::id);
    id = in.get<UniqueId>();
  } else {
    id = make_unique_id();
    socket_->send(Writer().put(Word::id).put(id).bytes());
  }
  communicator_.emplace(id, dialled_ ? 0 : 1);

  // The first round is a parcel each way that nobody awaits. It makes NCCL connect, and proves that it can.
  const std::unique_ptr<Courier> nobody = mailroom_->courier_for(dialled_ ? 0 : 1);
  nobody->send(nobody->take(device_), 8);
}

void Conduit::listen() {
  while (const std::optional<std::string> card = socket_->receive()) {
    Reader in(*card);
    const Word word = in.choice(Word::round, Word::done);
    if (word == Word::room) their_room_ += in.count(Mailroom::kParcels - their_room_);
    if (word == Word::done) ++ended_there_;
    if (word != Word::round) continue;
    if (theirs_.size() > 2 * kRoundsAhead) throw Malformed("it announces too many rounds");
    std::vector<Mailroom::Item>& items = theirs_.emplace_back();
    for (std::uint32_t left = in.count(Mailroom::kParcels); left > 0; --left) {
      const auto label = in.get<Mailroom::Label>();
      if (label.nbytes == 0 || label.nbytes > kMaxSliceBytes) throw Malformed("a parcel's size is wrong");
      items.push_back({label, mailroom_->reserve()});
    }
  }
}

void Conduit::announce() {
  if (const std::uint32_t freed = mailroom_->take_freed()) socket_->send(Writer().put(Word::room).count(freed).bytes());
  if (!ours_.empty() || rounds_.size() >= kRoundsAhead) return;
  std::vector<Mailroom::Item> items = mailroom_->take_outgoing(std::min(their_room_, Mailroom::kParcels / 2));
  if (items.empty() && theirs_.empty()) return;
  if (rounds_.empty()) last_progress_ = Clock::now();
  their_room_ -= static_cast<std::uint32_t>(items.size());
  Writer out;
  out.put(Word::round).count(items.size());
  for (const Mailroom::Item& item : items) out.put(item.label);
  socket_->send(out.bytes());
  ours_.push_back(std::move(items));
}

void Conduit::launch() {
  if (!communicator_->settled()) return;
  if (std::exchange(launching_, false)) rounds_.back().work = gpu().mark(device_, stream_.get());
  if (ours_.empty() || theirs_.empty()) return;
  const Round& round = rounds_.emplace_back(std::move(ours_.front()), std::move(theirs_.front()));
  ours_.pop_front();
  theirs_.pop_front();
  launching_ = true;
  communicator_->begin_group();
  for (const auto& [label, parcel] : round.outgoing) communicator_->send(parcel.get(), label.nbytes, stream_.get());
  for (const auto& [label, parcel] : round.incoming) communicator_->receive(parcel.get(), label.nbytes, stream_.get());
  communicator_->end_group();
}

// A kernel also ends, over stale bytes, if either side has aborted. So a round counts only once both say that it has
// ended.
void Conduit::collect() {
  for (std::size_t index = 0; index + (launching_ ? 1U : 0U) < rounds_.size(); ++index) {
    Round& round = rounds_[index];
    if (round.ended_here) continue;
    if (round.work && !round.work->done()) break;
    communicator_->settled();
    round.ended_here = true;
    round.outgoing.clear();
    socket_->send(Writer().put(Word::done).bytes());
  }
  for (; ended_there_ > 0 && !rounds_.empty() && rounds_.front().ended_here; --ended_there_) {
    for (Mailroom::Item& item : rounds_.front().incoming) mailroom_->deliver(std::move(item));
    rounds_.pop_front();
    last_progress_ = Clock::now();
    mailroom_->open();
  }
}

// Those that were at work when the limit was passed are looked at again as each falls idle.
std::optional<Duration> Conduit::idle_nap() {
  const Instant now = Clock::now();
  const Instant idle_at = mailroom_->last_used() + CommunicatorLimit::kIdleAfter;
  if (now < idle_at) return idle_at - now;
  limit_.enforce(now);
  return std::nullopt;
}

void Conduit::sleep(bool busy) {
  const Duration waited = Clock::now() - last_progress_;
  const Duration timeout = context_.settings.timeout;
  if (busy && waited > (mailroom_->ready() ? timeout : std::max(timeout, kLeastPatienceToStart))) {
    throw Error(Fault::timeout, cat("its communicator made no progress for ", in_seconds(waited)));
  }
  std::array<pollfd, 2> watched = {
      {{socket_->fd(), static_cast<short>(socket_->events())}, {mailroom_->doorbell(), POLLIN}}};
  const std::optional<Duration> longest = busy ? poll_interval(waited) : idle_nap();
  const timespec nap{longest.value_or(0s) / 1s, (longest.value_or(0s) % 1s).count()};
  ppoll(watched.data(), watched.size(), longest ? &nap : nullptr, nullptr);
  eventfd_t rings = 0;
  if (watched[1].revents != 0) eventfd_read(mailroom_->doorbell(), &rings);
  mailroom_->require_not_closed();
}

}  // namespace crossdock::nccl

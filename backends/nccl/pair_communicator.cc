#include "backends/nccl/pair_communicator.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "engine/os/text.h"
#include "engine/wire/data_frames.h"

namespace crossdock::nccl {
namespace {

// The second is agreed on and queued while the first runs.
constexpr std::size_t kRoundsAhead = 2;
// Loading NCCL's kernels and finding its network can take longer than a short timeout.
constexpr Duration kLeastPatienceToStart = 60s;

}  // namespace

PairCommunicator::PairCommunicator(const BackendContext& context, CommunicatorLimit& limit, FramedStream socket,
                                   bool dialled)
    : context_(context),
      limit_(limit),
      dialled_(dialled),
      socket_(std::move(socket)),
      thread_(os::start_thread("crossdock-nccl", [this] { live(); })) {}

PairCommunicator::~PairCommunicator() {
  staging_queue_->close({Fault::cancelled, "its communicator was given up"});
  thread_.join();
}

void PairCommunicator::live() {
  std::shared_ptr<void> bound;
  try {
    if (!started_gpu() || gpu().prepared_device() < 0) throw Error(Fault::no_route, "it has no GPU memory");
    device_ = gpu().prepared_device();
    bound = gpu().bind_thread(device_);
    run();
  } catch (const std::exception& error) {
    staging_queue_->close(as_error(error));
    if (!dialled_ && as_error(error).fault() == Fault::no_route) socket_->refuse_setup(as_error(error));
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

void PairCommunicator::run() {
  limit_.add(staging_queue_);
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

void PairCommunicator::join() {
  // An id costs its maker a thread until both ranks have come, so all else that can fail comes first.
  load_library();
  // Freeing waits for the device, and a connection may be the last to hold it.
  auto memory = std::make_shared<std::shared_ptr<void>>(gpu().allocate(device_, StagingQueue::bytes_needed()));
  staging_queue_->stock(device_, {memory->get(), [&blocking_pool = context_.blocking_pool, memory](void*) mutable {
                                    blocking_pool.post([kept = std::move(memory)] {});
                                  }});
  stream_ = gpu().make_stream(device_);

  UniqueId id{};
  if (dialled_) {
    socket_->send_setup(Writer().put(SocketPurpose::communicator).bytes());
    std::optional<std::string> card;
    while (!(card = socket_->receive_setup())) sleep(true);
    Reader in(*card);
    in.choice(Opcode::id, Opcode::id);
    id = in.get<UniqueId>();
  } else {
    id = make_unique_id();
    socket_->send_setup(Writer().put(Opcode::id).put(id).bytes());
  }
  communicator_.emplace(id, dialled_ ? 0 : 1);

  // The first round is a buffer each way that nobody awaits. It makes NCCL connect, and proves that it can.
  const std::unique_ptr<GpuSideChannel> nobody = staging_queue_->open_side_channel(dialled_ ? 0 : 1);
  nobody->send(nobody->take(device_), 8);
}

void PairCommunicator::listen() {
  while (const std::optional<std::string> card = socket_->receive_setup()) {
    Reader in(*card);
    const Opcode opcode = in.choice(Opcode::round, Opcode::done);
    if (opcode == Opcode::room) their_room_ += in.count(StagingQueue::kBuffers - their_room_);
    if (opcode == Opcode::done) ++ended_there_;
    if (opcode != Opcode::round) continue;
    if (theirs_.size() > 2 * kRoundsAhead) throw Malformed("it announces too many rounds");
    std::vector<StagingQueue::Item>& items = theirs_.emplace_back();
    for (std::uint32_t left = in.count(StagingQueue::kBuffers); left > 0; --left) {
      const auto label = in.get<StagingQueue::Label>();
      if (label.nbytes == 0 || label.nbytes > kMaxSliceBytes) throw Malformed("a parcel's size is wrong");
      items.push_back({label, staging_queue_->reserve()});
    }
  }
}

void PairCommunicator::announce() {
  if (const std::uint32_t freed = staging_queue_->take_freed())
    socket_->send_setup(Writer().put(Opcode::room).count(freed).bytes());
  if (!ours_.empty() || rounds_.size() >= kRoundsAhead) return;
  std::vector<StagingQueue::Item> items =
      staging_queue_->take_outgoing(std::min(their_room_, StagingQueue::kBuffers / 2));
  if (items.empty() && theirs_.empty()) return;
  if (rounds_.empty()) last_progress_ = Clock::now();
  their_room_ -= static_cast<std::uint32_t>(items.size());
  Writer out;
  out.put(Opcode::round).count(items.size());
  for (const StagingQueue::Item& item : items) out.put(item.label);
  socket_->send_setup(out.bytes());
  ours_.push_back(std::move(items));
}

void PairCommunicator::launch() {
  if (!communicator_->settled()) return;
  if (std::exchange(launching_, false)) rounds_.back().work = gpu().mark(device_, stream_.get());
  if (ours_.empty() || theirs_.empty()) return;
  const Round& round = rounds_.emplace_back(std::move(ours_.front()), std::move(theirs_.front()));
  ours_.pop_front();
  theirs_.pop_front();
  launching_ = true;
  communicator_->begin_group();
  for (const auto& [label, buffer] : round.outgoing) communicator_->send(buffer.get(), label.nbytes, stream_.get());
  for (const auto& [label, buffer] : round.incoming) communicator_->receive(buffer.get(), label.nbytes, stream_.get());
  communicator_->end_group();
}

// A kernel also ends, over stale bytes, if either side has aborted. So a round counts only once both say that it has
// ended.
void PairCommunicator::collect() {
  for (std::size_t index = 0; index + (launching_ ? 1U : 0U) < rounds_.size(); ++index) {
    Round& round = rounds_[index];
    if (round.ended_here) continue;
    if (round.work && !round.work->done()) break;
    communicator_->settled();
    round.ended_here = true;
    round.outgoing.clear();
    socket_->send_setup(Writer().put(Opcode::done).bytes());
  }
  for (; ended_there_ > 0 && !rounds_.empty() && rounds_.front().ended_here; --ended_there_) {
    for (StagingQueue::Item& item : rounds_.front().incoming) staging_queue_->deliver(std::move(item));
    rounds_.pop_front();
    last_progress_ = Clock::now();
    staging_queue_->open();
  }
}

// Those that were at work when the limit was passed are looked at again as each falls idle.
std::optional<Duration> PairCommunicator::idle_nap() {
  const Instant now = Clock::now();
  const Instant idle_at = staging_queue_->last_used() + CommunicatorLimit::kIdleAfter;
  if (now < idle_at) return idle_at - now;
  limit_.enforce(now);
  return std::nullopt;
}

void PairCommunicator::sleep(bool busy) {
  const Duration waited = Clock::now() - last_progress_;
  const Duration timeout = context_.settings.timeout;
  if (busy && waited > (staging_queue_->ready() ? timeout : std::max(timeout, kLeastPatienceToStart))) {
    throw Error(Fault::timeout, fmt::format("its communicator made no progress for {}", in_seconds(waited)));
  }
  std::array<pollfd, 2> watched = {
      {{socket_->socket().get(), static_cast<short>(socket_->poll_events())}, {staging_queue_->doorbell(), POLLIN}}};
  const std::optional<Duration> longest = busy ? poll_interval(waited) : idle_nap();
  const timespec nap{longest.value_or(0s) / 1s, (longest.value_or(0s) % 1s).count()};
  ppoll(watched.data(), watched.size(), longest ? &nap : nullptr, nullptr);
  eventfd_t rings = 0;
  if (watched[1].revents != 0) eventfd_read(staging_queue_->doorbell(), &rings);
  staging_queue_->require_not_closed();
}

}  // namespace crossdock::nccl

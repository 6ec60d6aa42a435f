#include "backends/nccl/pair_communicator.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "engine/os/text.h"
#include "engine/wire/data_frames.h"

namespace crossdock::nccl {
namespace {

// The sides agree on the next round, and queue it, while the current round runs.
constexpr std::size_t kRoundsAhead = 2;
// Loading NCCL's kernels and finding its network can take longer than a short timeout.
constexpr Duration kMinStartTimeout = 60s;

}  // namespace

PairCommunicator::PairCommunicator(const BackendContext& context, CommunicatorLimit& limit, FramedStream socket,
                                   bool dialled)
    : context_(context),
      limit_(limit),
      dialled_(dialled),
      socket_(std::move(socket)),
      thread_(os::start_thread("crossdock-nccl", [this] { thread_main(); })) {}

PairCommunicator::~PairCommunicator() {
  staging_queue_->close({Fault::cancelled, "its communicator was given up"});
  thread_.join();
}

void PairCommunicator::thread_main() {
  std::shared_ptr<void> device_binding;
  try {
    if (!started_gpu() || gpu().prepared_device() < 0) throw Error(Fault::no_route, "it has no GPU memory");
    device_ = gpu().prepared_device();
    device_binding = gpu().bind_thread(device_);
    run();
  } catch (const std::exception& error) {
    staging_queue_->close(as_error(error));
    if (!dialled_ && as_error(error).fault() == Fault::no_route) socket_->refuse_setup(as_error(error));
  }
  socket_.reset();
  communicator_.reset();
  // The abort has ended NCCL's kernels, so their buffers can be released.
  rounds_.clear();
  our_lists_.clear();
  their_lists_.clear();
  stream_.reset();
  ended_ = true;
}

void PairCommunicator::run() {
  limit_.add(staging_queue_);
  limit_.enforce(Clock::now());
  connect();
  for (;;) {
    receive_frames();
    finish_rounds();
    announce_round();
    launch_round();
    wait_for_events(!our_lists_.empty() || !their_lists_.empty() || !rounds_.empty());
  }
}

void PairCommunicator::connect() {
  // Making a unique id starts a thread in NCCL that lives until both ranks have connected. Everything else that can
  // fail therefore comes first.
  load_library();
  // A connection may be the last to hold the memory. Freeing waits for the device, so the blocking pool does it.
  auto memory = std::make_shared<std::shared_ptr<void>>(gpu().allocate(device_, StagingQueue::bytes_needed()));
  staging_queue_->set_memory(device_, {memory->get(), [&blocking_pool = context_.blocking_pool, memory](void*) mutable {
                                         blocking_pool.post([kept = std::move(memory)] {});
                                       }});
  stream_ = gpu().make_stream(device_);

  UniqueId id{};
  if (dialled_) {
    socket_->send_setup(Writer().put(SocketPurpose::communicator).bytes());
    std::optional<std::string> body;
    while (!(body = socket_->receive_setup())) wait_for_events(true);
    Reader in(*body);
    in.choice(Opcode::unique_id, Opcode::unique_id);
    id = in.get<UniqueId>();
  } else {
    id = make_unique_id();
    socket_->send_setup(Writer().put(Opcode::unique_id).put(id).bytes());
  }
  communicator_.emplace(id, dialled_ ? 0 : 1);

  // The first round sends one buffer each way, which no connection reads. It makes NCCL connect, and proves that the
  // communicator works.
  const std::unique_ptr<GpuSideChannel> unread = staging_queue_->open_side_channel(dialled_ ? 0 : 1);
  unread->send(unread->take(device_), 8);
}

void PairCommunicator::receive_frames() {
  while (const std::optional<std::string> body = socket_->receive_setup()) {
    Reader in(*body);
    const Opcode opcode = in.choice(Opcode::round, Opcode::done);
    if (opcode == Opcode::credits) credits_ += in.count(StagingQueue::kBuffers - credits_);
    if (opcode == Opcode::done) ++ended_at_peer_;
    if (opcode != Opcode::round) continue;
    if (their_lists_.size() > 2 * kRoundsAhead) throw Malformed("it announces too many rounds");
    std::vector<StagingQueue::Item>& items = their_lists_.emplace_back();
    for (std::uint32_t left = in.count(StagingQueue::kBuffers); left > 0; --left) {
      const auto info = in.get<StagingQueue::BufferInfo>();
      if (info.nbytes == 0 || info.nbytes > kMaxSliceBytes) throw Malformed("a staging buffer's size is wrong");
      items.push_back({info, staging_queue_->reserve()});
    }
  }
}

void PairCommunicator::announce_round() {
  if (const std::uint32_t freed = staging_queue_->take_freed())
    socket_->send_setup(Writer().put(Opcode::credits).count(freed).bytes());
  if (!our_lists_.empty() || rounds_.size() >= kRoundsAhead) return;
  std::vector<StagingQueue::Item> items = staging_queue_->take_outgoing(std::min(credits_, StagingQueue::kBuffers / 2));
  if (items.empty() && their_lists_.empty()) return;
  if (rounds_.empty()) last_progress_ = Clock::now();
  credits_ -= static_cast<std::uint32_t>(items.size());
  Writer out;
  out.put(Opcode::round).count(items.size());
  for (const StagingQueue::Item& item : items) out.put(item.info);
  socket_->send_setup(out.bytes());
  our_lists_.push_back(std::move(items));
}

void PairCommunicator::launch_round() {
  if (!communicator_->ready_for_call()) return;
  if (std::exchange(launching_, false)) rounds_.back().work = gpu().mark(device_, stream_.get());
  if (our_lists_.empty() || their_lists_.empty()) return;
  const Round& round = rounds_.emplace_back(std::move(our_lists_.front()), std::move(their_lists_.front()));
  our_lists_.pop_front();
  their_lists_.pop_front();
  launching_ = true;
  communicator_->begin_group();
  for (const auto& [info, buffer] : round.outgoing) communicator_->send(buffer.get(), info.nbytes, stream_.get());
  for (const auto& [info, buffer] : round.incoming) communicator_->receive(buffer.get(), info.nbytes, stream_.get());
  communicator_->end_group();
}

// If either side aborts, a kernel ends without an error and leaves stale bytes. A round's buffers are therefore
// delivered only once both sides have reported the round done.
void PairCommunicator::finish_rounds() {
  for (std::size_t index = 0; index + (launching_ ? 1U : 0U) < rounds_.size(); ++index) {
    Round& round = rounds_[index];
    if (round.ended_here) continue;
    if (round.work && !round.work->done()) break;
    communicator_->ready_for_call();  // Throws if the communicator has failed.
    round.ended_here = true;
    round.outgoing.clear();
    socket_->send_setup(Writer().put(Opcode::done).bytes());
  }
  for (; ended_at_peer_ > 0 && !rounds_.empty() && rounds_.front().ended_here; --ended_at_peer_) {
    for (StagingQueue::Item& item : rounds_.front().incoming) staging_queue_->deliver(std::move(item));
    rounds_.pop_front();
    last_progress_ = Clock::now();
    staging_queue_->mark_ready();
  }
}

// A communicator that was busy when the limit was exceeded could not be closed then. So each communicator enforces the
// limit again when it becomes idle.
std::optional<Duration> PairCommunicator::idle_timeout() {
  const Instant now = Clock::now();
  const Instant idle_at = staging_queue_->last_used() + CommunicatorLimit::kIdleAfter;
  if (now < idle_at) return idle_at - now;
  limit_.enforce(now);
  return std::nullopt;
}

void PairCommunicator::wait_for_events(bool busy) {
  const Duration waited = Clock::now() - last_progress_;
  const Duration timeout = context_.settings.timeout;
  if (busy && waited > (staging_queue_->ready() ? timeout : std::max(timeout, kMinStartTimeout))) {
    throw Error(Fault::timeout, fmt::format("its communicator made no progress for {}", in_seconds(waited)));
  }
  const os::Next next = socket_->await();
  std::array<pollfd, 2> watched = {{{next.fd, static_cast<short>(next.events)}, {staging_queue_->wake_fd(), POLLIN}}};
  std::optional<Duration> longest = busy ? poll_interval(waited) : idle_timeout();
  if (next.kind == os::Next::Kind::again) longest = 0s;
  const timespec relative_timeout{longest.value_or(0s) / 1s, (longest.value_or(0s) % 1s).count()};
  ppoll(watched.data(), watched.size(), longest ? &relative_timeout : nullptr, nullptr);
  eventfd_t wake_ups = 0;
  if (watched[1].revents != 0) eventfd_read(staging_queue_->wake_fd(), &wake_ups);
  staging_queue_->require_not_closed();
}

}  // namespace crossdock::nccl

#include "crossdock/device_channel.h"

#include "crossdock/interrupt.h"
#include "crossdock/limits.h"
#include "engine/device_api/failure.h"
#include "engine/device_api/signals_ticket.h"
#include "engine/os/fd.h"
#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

namespace protocol = device::protocol;

// Up to this many blocks go by the driver's copies, which need no SM unless they are within one GPU. More would take a
// copy kernel, for which the user's waiting kernel may leave no room.
constexpr std::size_t kBlocksWithoutKernel = 4;

static_assert(protocol::kMaxAdd == limits::kChannelAdd);

DeviceChannelOptions checked_options(const Region& buffer, const DeviceChannelOptions& options) {
  if (buffer.nbytes() == 0) throw std::invalid_argument("a device channel's buffer must not be empty");
  if (options.signals == 0 || options.signals > limits::kChannelCounters) {
    throw std::invalid_argument(fmt::format("`signals` must be from 1 to {}", group_digits(limits::kChannelCounters)));
  }
  if (options.queue_depth == 0) throw std::invalid_argument("`queue_depth` must be at least 1");
  if (options.timeout && *options.timeout <= Duration::zero())
    throw std::invalid_argument("`timeout` must be positive");
  return options;
}

Channel open_channel(Endpoint& endpoint, const Region& buffer, const device_api::KernelMemory& memory) {
  Channel channel = endpoint.channel({.place = buffer.place()});
  channel.add_counters(memory.counted_signals());
  return channel;
}

}  // namespace

class DeviceChannel::Parts {
 public:
  Parts(Endpoint& endpoint, const Region& buffer, const DeviceChannelOptions& options)
      : endpoint_(endpoint),
        timeout_(endpoint.timeout()),
        memory_(std::make_shared<device_api::KernelMemory>(endpoint, buffer, checked_options(buffer, options))),
        channel_(open_channel(endpoint, buffer, *memory_)),
        source_(channel_.add_source(buffer)),
        fence_(memory_),
        proxy_(*memory_, channel_, fence_, options.queue_depth),
        signals_ticket_(device_api::export_signals(endpoint, *memory_)) {}

  bool inherited() const { return fork_guard_.inherited(); }
  const device_api::KernelMemory& memory() const { return *memory_; }
  const std::string& signals_ticket() const { return signals_ticket_; }

  device::Handle handle() {
    proxy_.expect_commands();
    return memory_->handle();
  }

  std::uint32_t add_peer(std::string_view ticket, std::string_view signals_ticket, bool force_proxy) {
    require_open();
    const std::scoped_lock lock(mutex_);
    require_open();
    const std::uint32_t index = proxy_.peer_count();
    if (index == protocol::kMaxPeers) {
      throw Error(Fault::limit_exceeded, fmt::format("a device channel may have at most {} peers", index));
    }
    const Remote remote = endpoint_.open(ticket);
    if (remote.nbytes() >> device::Command::kOffsetBits != 0) throw std::invalid_argument("the ticket is too long");
    std::optional<Remote> signals;
    if (!signals_ticket.empty()) signals = device_api::open_signals(endpoint_, signals_ticket);

    // A mapped peer has a target too, because a target is what hears of a revoke.
    const Channel::TargetId target = channel_.add_target(remote, signals ? RemoteSpan(*signals) : RemoteSpan());
    std::unique_ptr<device_api::ProxyPeer> peer;
    try {
      peer = describe(index, target, remote, signals);
      if (!force_proxy && remote.access() == Access::read_write) map(*peer, remote, signals);
      memory_->write_peer(index, peer->entry);
    } catch (...) {
      channel_.remove_target(target);
      throw;
    }
    // The proxy knows the peer before any kernel can name it.
    proxy_.add_peer(std::move(peer));
    memory_->set_peer_count(index + 1);
    return index;
  }

  std::string path(std::uint32_t peer) const {
    if (peer >= proxy_.peer_count()) throw std::invalid_argument(fmt::format("the channel has no peer {}", peer));
    return proxy_.peer(peer).path;
  }

  void check() {
    require_open();
    proxy_.drain();
    try {
      device_api::throw_any_failure(*memory_, proxy_);
    } catch (const std::exception&) {
      failure_was_seen_ = true;
      throw;
    }
    require_open();  // A drain also ends when another thread closes the channel.
  }

  void close() {
    if (inherited()) return;
    const std::scoped_lock lock(mutex_);
    if (!closed_) {
      proxy_.drain();
      try {
        if (!failure_was_seen_) device_api::throw_any_failure(*memory_, proxy_);
      } catch (const std::exception&) {
        unraised_failure_ = std::current_exception();
      }
      closed_ = true;
      fence_.fail_channel();
      proxy_.stop();
      fence_.finish(timeout_);
      channel_.close();
      memory_->release_source();
    }
    // Peers hear that the counted words have gone, and then end their loans of the mapped ones. A region that can't be
    // fenced in time is revoked all the same, and the endpoint keeps its memory.
    for (const Region& words : {memory_->counted_signals(), memory_->mapped_signals()}) {
      try {
        if (!revoked_) words.close();
      } catch (const Error&) {
        if (!unraised_failure_) unraised_failure_ = std::current_exception();
      }
    }
    revoked_ = true;
    if (unraised_failure_) std::rethrow_exception(std::exchange(unraised_failure_, nullptr));
  }

 private:
  void require_open() const {
    if (inherited()) throw std::invalid_argument("a forked child can't use its parent's device channel");
    if (closed_) throw std::invalid_argument("the device channel is closed");
  }

  std::unique_ptr<device_api::ProxyPeer> describe(std::uint32_t index, Channel::TargetId target, const Remote& remote,
                                                  const std::optional<Remote>& signals) const {
    const std::string path = channel_.path(target);
    const std::size_t max_blocks = path == "nic" ? ChannelOptions().max_blocks : kBlocksWithoutKernel;
    return std::make_unique<device_api::ProxyPeer>(device_api::ProxyPeer{
        .label = fmt::format("peer {} ({})", index, printable(peer_of(remote).name())),
        .path = path,
        .target = target,
        .entry = {.nbytes = remote.nbytes(), .signal_count = signals ? signals->nbytes() / sizeof(device::u64) : 0},
        .puts = {index, source_, target, max_blocks}});
  }

  void map(device_api::ProxyPeer& peer, const Remote& remote, const std::optional<Remote>& signals) const {
    const std::optional<Loan> bytes = endpoint_.map(remote, memory_->place());
    if (!bytes) return;
    peer.path = "stores";
    peer.entry.memory = static_cast<char*>(peer.loans.emplace_back(*bytes).data());
    if (!signals) return;
    if (const std::optional<Loan> words = device_api::map_signals(endpoint_, *signals, memory_->place())) {
      peer.entry.signals = static_cast<device::u64*>(peer.loans.emplace_back(*words).data());
    }
  }

  Endpoint& endpoint_;
  const Duration timeout_;
  const os::ForkGuard fork_guard_;
  const std::shared_ptr<device_api::KernelMemory> memory_;
  Channel channel_;
  const Channel::SourceId source_;
  device_api::KernelFence fence_;
  device_api::Proxy proxy_;
  const std::string signals_ticket_;
  std::mutex mutex_;  ///< One thread at a time adds a peer or closes.
  bool revoked_ = false;
  std::exception_ptr unraised_failure_;  ///< It outlasts a `close` that Ctrl-C has interrupted.
  std::atomic<bool> closed_ = false;
  std::atomic<bool> failure_was_seen_ = false;
};

DeviceChannel::DeviceChannel(Endpoint& endpoint, const Region& buffer, const DeviceChannelOptions& options)
    : parts_(std::make_unique<Parts>(endpoint, buffer, options)) {}

DeviceChannel::~DeviceChannel() {
  // The threads and locks are the parent's, so a forked child must never destroy the parts.
  if (parts_->inherited()) {
    std::ignore = parts_.release();
    return;
  }
  try {
    const InterruptScope uninterrupted(nullptr);
    parts_->close();
  } catch (const std::exception& error) {
    log(LogLevel::warning, error.what());
  }
}

const std::string& DeviceChannel::signals_ticket() const { return parts_->signals_ticket(); }

std::uint32_t DeviceChannel::add_peer(std::string_view ticket, std::string_view signals_ticket, bool force_proxy) {
  return parts_->add_peer(ticket, signals_ticket, force_proxy);
}

std::string DeviceChannel::path(std::uint32_t peer) const { return parts_->path(peer); }

device::Handle DeviceChannel::handle() const { return parts_->handle(); }

void DeviceChannel::check() { parts_->check(); }

void DeviceChannel::close() { parts_->close(); }

const Region& DeviceChannel::state_region() const { return parts_->memory().state(); }

}  // namespace crossdock

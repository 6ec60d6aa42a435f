#include "engine/rdma/key_fetcher.h"

#include "engine/memory/region.h"
#include "engine/os/text.h"

namespace crossdock {

std::vector<std::shared_ptr<const Buffer>> local_buffers_of(const SubTransfer& sub_transfer) {
  const Span::Sources& regions = *sub_transfer.regions;
  std::vector<std::shared_ptr<const Buffer>> buffers(regions.size());
  for (const Pattern& pattern : sub_transfer.local.patterns()) {
    if (!buffers[pattern.tag]) buffers[pattern.tag] = regions[pattern.tag]->buffer();
  }
  return buffers;
}

// Registers one piece in each step, so that a huge buffer doesn't keep others from the blocking pool. The guard keeps
// the memory alive during a step.
void KeyFetcher::register_local(const std::shared_ptr<const SubTransfer>& sub_transfer, NicMask also) {
  registering_.insert(sub_transfer.get());
  auto step = [this, sub_transfer, also, peer = host_.peer().shared_from_this(),
               buffers = local_buffers_of(*sub_transfer)]() mutable {
    std::string failure;
    try {
      const AccessGuard::Ref access = AccessGuard::enter(sub_transfer->guard);
      if (access && !buffers.empty()) {
        if (!buffers.back() || nics_.ensure_registered(*buffers.back(), NicSet::Use::local, also)) buffers.pop_back();
        if (!buffers.empty()) return os::Next::again();
      }
    } catch (const std::exception& error) {
      failure = error.what();
    }
    const std::scoped_lock lock(peer->mutex());
    on_registered(*sub_transfer, failure);
    return os::Next::finished();
  };
  std::make_shared<os::FunctionTask>(host_.peer().context().blocking_pool, std::move(step))->wake();
}

void KeyFetcher::on_registered(const SubTransfer& sub_transfer, const std::string& failure) {
  registering_.erase(&sub_transfer);
  if (sub_transfer.guard->closed()) return;
  PeerState& peer = host_.peer();
  if (!failure.empty() && sub_transfer.place.on_gpu()) {
    peer.warn(
        fmt::format("transfers with {} over {} go through pinned memory here: {}", peer.label(), transport_, failure));
  } else if (!failure.empty()) {
    const std::string why = fmt::format("{}: {}", transport_, failure);
    host_.exclude_backend(sub_transfer, why);
    peer.warn(fmt::format("transfers with {} can't use {}", peer.label(), why));
  }
  host_.reroute(sub_transfer, 0, sub_transfer.nbytes(), Clock::now());
}

// The buffers are asked for one after another, since the owner registers only one at a time anyway.
void KeyFetcher::fetch_remote(const std::shared_ptr<const SubTransfer>& sub_transfer, NicMask wanted) {
  std::pair<const Target*, std::uint32_t> lacking;
  visit_remote_buffers(*sub_transfer, nics_, [&](const Target& target, std::uint32_t buffer) {
    if (keys_of(target, buffer).missing(wanted) != 0) lacking = {&target, buffer};
  });
  if (lacking.first) return request(sub_transfer, *lacking.first, lacking.second, {wanted});
  host_.reroute(*sub_transfer, 0, sub_transfer->nbytes(), Clock::now());
}

// The sub-transfer keeps the target alive.
void KeyFetcher::request(const std::shared_ptr<const SubTransfer>& sub_transfer, const Target& target,
                         std::uint32_t buffer, KeyRequest asked) {
  fetching_.insert(sub_transfer.get());
  call(target, buffer, asked, [this, sub_transfer, &target, buffer, asked](const RpcReply& reply) {
    fetching_.erase(sub_transfer.get());
    if (sub_transfer->guard->closed()) return;
    if (reply.error && (!reply.from_peer() || reply.error->fault() == Fault::access_denied))
      return host_.failed(*sub_transfer, *reply.error);
    if (!take_keys(keys_of(target, buffer), asked.also, reply))
      return request(sub_transfer, target, buffer, asked.repeated());
    fetch_remote(sub_transfer, asked.also);
  });
}

bool KeyFetcher::take_keys(const RemoteKeys& known, NicMask wanted, const RpcReply& reply) {
  const KeyHandle handle = reply.error ? KeyHandle{.why_staged = ""} : KeyHandle::read(reply.frame->body);
  if (!handle.keys && !handle.why_staged) return false;
  if (const RemoteKeys* given = handle.keys.get()) {
    const auto shape = [](const Keys& keys) { return std::tuple(keys.base, keys.size, keys.piece_bits, keys.nics); };
    if (shape(*given) != shape(known)) throw Malformed("a buffer has changed");
    for (std::size_t nic = 0; nic < known.nics; ++nic) {
      if (given->has(nic) && !known.has(nic)) known.add(nic, given->of(nic));
    }
    on_nics_(given->addresses);
  }
  known.refuse(wanted);
  return true;
}

void KeyFetcher::ask_for_nics(const Target& target, std::uint32_t buffer) {
  call(target, buffer, {}, [this](const RpcReply& reply) {
    const KeyHandle handle = reply.error ? KeyHandle{} : KeyHandle::read(reply.frame->body);
    if (handle.keys) on_nics_(handle.keys->addresses);
  });
}

void KeyFetcher::call(const Target& target, std::uint32_t buffer, KeyRequest asked, RpcCallback callback) {
  const ExportMemoryCall arguments{host_.prove(target.credential), buffer, asked.encode(), std::string(transport_)};
  host_.call(CallKind::export_memory, arguments.encode(), std::move(callback));
}

std::optional<Instant> KeyFetcher::last_progress(const SubTransfer& sub_transfer) const {
  if (registering_.contains(&sub_transfer)) return kNever;
  if (fetching_.contains(&sub_transfer)) return host_.status().last_reply;
  return {};
}

}  // namespace crossdock

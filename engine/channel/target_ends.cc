#include "engine/channel/target_ends.h"

#include <thread>

#include "crossdock/limits.h"
#include "engine/wire/control_frames.h"

namespace crossdock {
namespace {

// How long an end waits for the peer to give a better reason than the NIC has.
constexpr Duration kLongestWaitForReason = 1s;
constexpr Duration kPauseBeforeRepeat = 100ms;
constexpr Duration kLongestLinger = 200ms;
constexpr Duration kPauseWhileLingering = 50us;

}  // namespace

TargetEnd::TargetEnd(TargetEnds& ends, TargetSide side, std::uint64_t id)
    : Task(ends.peer().context().connect_pool), ends_(ends.peer().share(ends)), side_(side), id_(id) {}

void TargetEnd::stop(const Error& why) {
  {
    const std::scoped_lock lock(reason_mutex_);
    if (!reason_ || (reason_->first == Fault::failed && why.fault() != Fault::failed)) {
      reason_.emplace(why.fault(), why.what());
    }
  }
  wake();
}

void TargetEnd::stop_now(const Error& why) {
  stop(why);
  advance(true);
}

std::optional<Error> TargetEnd::reason() const {
  const std::scoped_lock lock(reason_mutex_);
  return reason_ ? std::optional(std::make_from_tuple<Error>(*reason_)) : std::nullopt;
}

void TargetEnd::unless_stopped(const std::function<void()>& function) {
  const std::scoped_lock lock(turn_);
  if (const std::optional<Error> why = reason()) throw Error(*why);
  function();
}

os::Next TargetEnd::advance(bool at_once) {
  const std::scoped_lock lock(turn_);
  if (finished_) return os::Next::finished();
  if (!reason()) {
    try {
      serve();
      return {};
    } catch (const std::exception& error) {
      stop(as_error(error));
    }
  }
  if (!released_) {
    linger_deadline_ = std::min(linger_deadline_, Clock::now() + kLongestLinger);
    for (; lingers() && Clock::now() < linger_deadline_; std::this_thread::sleep_for(kPauseWhileLingering)) {
      if (!at_once) return os::Next::at(Clock::now() + kPauseWhileLingering);
    }
    const bool writes_on_their_way = release();
    released_ = true;
    answer_deadline_ = Clock::now() + kLongestWaitForReason;
    tell_peer(writes_on_their_way);
  }
  const Error why = reason().value();
  const bool wants_reason = side_ == TargetSide::holder && why.fault() == Fault::failed && !at_once;
  if (wants_reason && !answered_ && Clock::now() < answer_deadline_) return os::Next::at(answer_deadline_);
  finish(why);
  finished_ = true;
  return os::Next::finished();
}

// The end stays listed until the peer has answered, so that a call which crosses this one is still given the reason.
void TargetEnd::tell_peer(bool writes_on_their_way) {
  const std::scoped_lock lock(ends_->peer().mutex());
  if (peer_knows_) {
    answered_ = true;
    return ends_->remove(*this);
  }
  // A failed write must never land on top of a later one, so transfers wait until the owner has closed its end.
  if (writes_on_their_way) ends_->send().failover().add_stray_target();
  call_detach(writes_on_their_way);
}

// The call outlasts the timeout, because a peer that is frozen or cut off still has its end.
void TargetEnd::call_detach(bool writes_on_their_way) {
  const auto self = std::static_pointer_cast<TargetEnd>(shared_from_this());
  const auto on_reply = [self, writes_on_their_way](const RpcReply& reply) {
    self->on_detached(reply, writes_on_their_way);
  };
  ends_->pairing()
      .client()
      .call(CallKind::detach, DetachCall{id_, side_, reason().value()}.encode(), on_reply)
      ->persistent = true;
}

// A reply that is malformed throws before anything has changed, and this is then called again with that error.
void TargetEnd::on_detached(const RpcReply& reply, bool writes_on_their_way) {
  if (reply.error) {
    stop(*reply.error);
  } else if (Reader rest = reply.frame->body; !rest.rest().empty()) {
    stop(read_reason(reply.frame->body));
  }
  answered_ = true;
  wake();
  const bool peer_may_have_its_end =
      reply.error && (reply.error->fault() == Fault::failed || reply.error->fault() == Fault::limit_exceeded);
  if (writes_on_their_way && peer_may_have_its_end) {
    const auto self = std::static_pointer_cast<TargetEnd>(shared_from_this());
    return ends_->peer().defer([self] { self->call_detach(true); }, Clock::now() + kPauseBeforeRepeat);
  }
  if (writes_on_their_way) ends_->send().failover().remove_stray_target();
  ends_->remove(*this);
}

void TargetEnds::add(const std::shared_ptr<TargetEnd>& end) {
  if (ends_.size() >= limits::kChannelTargets) {
    throw Error(Fault::limit_exceeded, fmt::format("two endpoints may have at most {} channel targets between them",
                                                   group_digits(limits::kChannelTargets)));
  }
  ends_.try_emplace({end->side(), end->id()}, end);
}

std::shared_ptr<TargetEnd> TargetEnds::find(TargetSide side, std::uint64_t id) const {
  const auto found = ends_.find({side, id});
  return found == ends_.end() ? nullptr : found->second;
}

void TargetEnds::remove(const TargetEnd& end) {
  if (auto node = ends_.extract({end.side(), end.id()})) {
    peer().mutex().after_unlock([dropped = std::move(node.mapped())] {});
  }
}

void TargetEnds::on_detach(const IncomingCall& call, const DetachCall& arguments) {
  const TargetSide side = arguments.caller == TargetSide::holder ? TargetSide::owner : TargetSide::holder;
  const std::shared_ptr<TargetEnd> end = find(side, arguments.id);
  if (!end) return pairing_.server().reply(call);
  end->peer_knows_ = true;
  end->stop(arguments.why);
  pairing_.server().reply_when(call, [end]() -> std::optional<std::string> {
    if (!end->released_) return {};
    Writer out;
    write_error(out, end->reason().value());
    return out.take();
  });
}

// The probe is deferred, because the pairing is in the middle of dropping the session.
void TargetEnds::on_session_lost() {
  if (ends_.empty() || pairing_.dead() || std::exchange(probing_, true)) return;
  peer().defer([this] {
    const DetachCall nothing{.why = {Fault::failed, ""}};
    pairing_.client().call(CallKind::detach, nothing.encode(), [this](const RpcReply& reply) {
      probing_ = false;
      if (reply.error) on_peer_lost(*reply.error);
    });
  });
}

void TargetEnds::on_peer_lost(const Error& error) {
  for (const auto& [key, end] : ends_) {
    // A peer that is only slow is still told, so that it drops its own end once it runs again.
    end->peer_knows_ |= error.fault() == Fault::peer_lost;
    end->stop(error);
  }
}

void TargetEnds::clear() {
  peer().mutex().after_unlock([dropped = std::exchange(ends_, {})] {});
}

}  // namespace crossdock

#include "engine/control/rpc_server.h"

#include <algorithm>

namespace crossdock {
namespace {

// An abandoned call leaves its caller's window, and may still be pending here.
constexpr std::size_t kMaxPendingCalls = 4 * (kOrderedWindow + kUnorderedWindow);

}  // namespace

std::optional<IncomingCall> RpcServer::accept(const std::shared_ptr<Session>& session, Reader& in) {
  const auto number = in.get<std::uint64_t>();
  const auto floor = in.get<std::uint64_t>();
  IncomingCall call{session, number, in.get<CallKind>()};
  if (pending_ >= kMaxPendingCalls) throw Malformed("too many calls at once");
  if (session->over_fabric() && !is_ordered(call.kind)) throw Malformed("that call needs the control connection");
  if (is_ordered(call.kind) && !is_new(call, floor)) return {};
  ++pending_;
  return call;
}

bool RpcServer::is_new(const IncomingCall& call, std::uint64_t floor) {
  for (auto at = ordered_.begin(); at != ordered_.end() && at->first < floor;) {
    at = at->second.reply ? ordered_.erase(at) : std::next(at);
  }
  if (call.number > highest_ordered_) {
    if (ordered_.size() > kMaxPendingCalls) throw Malformed("it runs too far ahead of our answers");
    highest_ordered_ = call.number;
    ordered_[call.number].add(call.session);
    return true;
  }
  // The call has been seen before, or else its caller abandoned it and a later one has overtaken it.
  if (const auto seen = ordered_.find(call.number); seen != ordered_.end()) {
    seen->second.add(call.session);
    if (seen->second.reply) call.session->send(FrameKind::reply, *seen->second.reply);
  }
  return false;
}

void RpcServer::reply(const IncomingCall& call, std::string body, std::vector<os::Fd> descriptors) {
  send(call, Writer().put(call.number).put(Fault{}).bytes(), std::move(body), std::move(descriptors));
}

void RpcServer::refuse(const IncomingCall& call, const std::exception& error) {
  Writer out;
  write_error(out.put(call.number), as_error(error));
  send(call, out.bytes(), {}, {});
}

void RpcServer::send(const IncomingCall& call, std::string_view head, std::string rest,
                     std::vector<os::Fd> descriptors) {
  --pending_;
  if (!is_ordered(call.kind))
    return call.session->send(FrameKind::reply, head, std::move(rest), std::move(descriptors));
  OrderedCall& ordered = ordered_[call.number];
  ordered.reply = std::string(head).append(rest);
  for (const std::weak_ptr<Session>& weak : ordered.sessions) {
    if (const std::shared_ptr<Session> session = weak.lock()) session->send(FrameKind::reply, *ordered.reply);
  }
}

void RpcServer::repeat_fabric_replies(Session& session) const {
  for (const auto& [number, call] : ordered_) {
    if (call.reply && !call.sessions[1].expired()) session.send(FrameKind::reply, *call.reply);
  }
}

void RpcServer::reply_when(IncomingCall call, Attempt attempt) {
  PolledCall polled{std::move(call), std::move(attempt)};
  if (try_to_reply(polled)) return;
  polled_.push_back(std::move(polled));
  last_polled_call_ = Clock::now();
  std::shared_ptr<os::Task> poller = poller_.lock();
  if (!poller) {
    poller_ = poller = std::make_shared<os::FunctionTask>(peer_.context().loop,
                                                          [server = peer_.share(*this)] { return server->poll(); });
  }
  poller->wake();
}

bool RpcServer::try_to_reply(const PolledCall& polled) {
  const IncomingCall& call = polled.call;
  std::optional<std::string> body;
  try {
    // Nobody reads the reply to an unordered call once its session has closed, because the caller calls again.
    body = is_ordered(call.kind) || !call.session->closed() ? polled.attempt() : "";
  } catch (const std::exception& error) {
    refuse(call, error);
    return true;
  }
  if (!body) return false;
  reply(call, std::move(*body));
  return true;
}

void RpcServer::retry() {
  const std::scoped_lock lock(peer_.mutex());
  std::erase_if(polled_, [this](const PolledCall& polled) { return try_to_reply(polled); });
}

os::Next RpcServer::poll() {
  retry();
  const std::scoped_lock lock(peer_.mutex());
  if (!polled_.empty()) return os::Next::poll(last_polled_call_, 50us);
  poller_.reset();
  return os::Next::finished();
}

bool RpcServer::has_pending_before(const IncomingCall& call) const {
  return std::any_of(ordered_.begin(), ordered_.find(call.number),
                     [](const auto& earlier) { return !earlier.second.reply; });
}

}  // namespace crossdock

#include "engine/control/rpc_client.h"

#include <utility>
#include <vector>

namespace crossdock {
namespace {

// With this much unsent, further calls wait where they can still be abandoned.
constexpr std::size_t kEnoughBacklog = 4 << 20;

}  // namespace

std::shared_ptr<RpcCall> RpcClient::call(CallKind kind, std::string body, RpcCallback callback) {
  auto call = std::make_shared<RpcCall>(RpcCall{kind, std::move(body), std::move(callback), Clock::now()});
  window_of(kind).waiting.push_back(call);
  if (unanswered_++ == 0 && last_progress_ >= awaited_since_) awaited_since_ = call->made;
  on_call_(kind);
  send_waiting();
  return call;
}

void RpcClient::abandon(RpcCall& call) {
  if (!call.callback) return;
  --unanswered_;
  call.callback = nullptr;
  call.body = std::string();
  Window& window = window_of(call.kind);
  window.sent.erase(call.number);
  while (!window.waiting.empty() && !window.waiting.front()->callback) window.waiting.pop_front();
  const std::shared_ptr<Session>& session = session_for(call.kind);
  if (session && !window.waiting.empty()) session->wake();  // The window may have room now.
}

bool RpcClient::waits_on_control() const {
  const Window& unordered = windows_[kUnordered];
  return fabric_session_ ? !unordered.sent.empty() || !unordered.waiting.empty() : busy();
}

Instant RpcClient::oldest_ordered_call() const {
  const Window& window = windows_[kOrdered];
  return window.sent.empty() ? kNever : window.sent.begin()->second->last_sent;
}

bool RpcClient::has_room(CallKind kind) {
  if (const auto& session = session_for(kind); !session || session->backlog() >= kEnoughBacklog) return false;
  const Window& window = window_of(kind);
  if (!is_ordered(kind)) return window.sent.size() < kUnorderedWindow;
  return window.sent.empty() || window.ordinal - window.sent.begin()->second->ordinal < kOrderedWindow;
}

void RpcClient::send_waiting() {
  for (Window& window : windows_) {
    while (!window.waiting.empty() && has_room(window.waiting.front()->kind)) {
      const std::shared_ptr<RpcCall> call = std::move(window.waiting.front());
      window.waiting.pop_front();
      if (!call->callback) continue;
      call->number = endpoint_.next_number();
      call->ordinal = window.ordinal++;
      window.sent.emplace(call->number, call);
      transmit(*call);
    }
  }
}

void RpcClient::transmit(RpcCall& call) {
  // The peer may forget its replies to all calls below the floor.
  const std::uint64_t floor = window_of(call.kind).sent.begin()->first;
  call.last_sent = Clock::now();
  session_for(call.kind)->send(FrameKind::call,
                               Writer().put(call.number).put(floor).put(call.kind).raw(call.body).bytes());
}

// Each session gets the unanswered calls in order, from the oldest on. So whichever session is the quicker, the peer
// sees no ordered call before those that precede it.
void RpcClient::resend(WindowIndex index) {
  for (const auto& [number, call] : windows_[index].sent) {
    if (session_for(call->kind)) transmit(*call);
  }
}

void RpcClient::switch_to(std::shared_ptr<Session> session) {
  session_ = std::move(session);
  resend(kUnordered);
  if (!fabric_session_) resend(kOrdered);
  send_waiting();
}

void RpcClient::switch_fabric_to(std::shared_ptr<Session> session) {
  fabric_session_ = std::move(session);
  resend(kOrdered);
  send_waiting();
}

void RpcClient::on_reply(const Session& session, Frame& frame) {
  const auto number = frame.body.get<std::uint64_t>();
  RpcReply reply{.frame = &frame, .page = session.page(), .transport = session.transport()};
  if (const auto fault = frame.body.get<Fault>(); fault != Fault{}) reply.error = read_error(frame.body, fault);
  for (Window& window : windows_) {
    if (const auto found = window.sent.find(number); found != window.sent.end()) {
      session.over_fabric() ? record_fabric_progress(Clock::now()) : record_progress(Clock::now());
      const std::shared_ptr<RpcCall> call = found->second;
      return finish(*call, reply);
    }
  }
}

void RpcClient::finish(RpcCall& call, const RpcReply& reply) {
  if (!call.callback) return;
  const RpcCallback callback = std::exchange(call.callback, nullptr);
  --unanswered_;
  window_of(call.kind).sent.erase(call.number);
  try {
    callback(reply);
  } catch (const Malformed& error) {
    callback({.error = error});
  }
}

void RpcClient::fail_if(const std::function<bool(const RpcCall&)>& chosen, const Error& error) {
  std::vector<std::shared_ptr<RpcCall>> calls;
  for (const Window& window : windows_) {
    for (const auto& [number, call] : window.sent) calls.push_back(call);
    calls.insert(calls.end(), window.waiting.begin(), window.waiting.end());
  }
  std::erase_if(calls, [&](const auto& call) { return !call->callback || !chosen(*call); });
  for (const std::shared_ptr<RpcCall>& call : calls) finish(*call, {.error = error});
  for (Window& window : windows_) std::erase_if(window.waiting, [](const auto& call) { return !call->callback; });
}

void RpcClient::fail_all(const Error& error) {
  fail_if([](const RpcCall&) { return true; }, error);
}

void RpcClient::fail_unrepeatable(const Error& error) {
  fail_if([](const RpcCall& call) { return is_ordered(call.kind) && call.was_sent(); }, error);
}

bool RpcClient::fail_older(Instant time, const Error& error) {
  if (awaited_since_ >= time) return false;  // Every unanswered call was made then or later.
  bool any = false;
  fail_if(
      [&](const RpcCall& call) {
        any |= call.made < time;
        return call.made < time && !call.persistent;
      },
      error);
  return any;
}

}  // namespace crossdock

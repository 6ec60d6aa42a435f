#include "engine/control/rpc_client.h"

#include "engine/endpoint/engine.h"

namespace crossdock {
namespace {

constexpr std::size_t kEnoughBacklog = 4 << 20;

}  // namespace

std::shared_ptr<Call> Caller::call(CallKind kind, std::string body, std::function<void(const Answer&)> answered) {
  auto made = std::make_shared<Call>(Call{kind, std::move(body), std::move(answered), Clock::now()});
  window_of(kind).waiting.push_back(made);
  if (unanswered_++ == 0 && last_answer_ >= awaited_since_) awaited_since_ = made->made;
  peer_.core->deadlines.watch(peer_);
  peer_.core->connections.connect(peer_);
  pump();
  return made;
}

void Caller::abandon(Call& call) {
  if (!call.answered) return;
  --unanswered_;
  call.answered = nullptr;
  call.body = std::string();
  Window& window = window_of(call.kind);
  window.sent.erase(call.number);
  while (!window.waiting.empty() && !window.waiting.front()->answered) window.waiting.pop_front();
  if (peer_.session && !window.waiting.empty()) peer_.session->wake();  // there may be room now
}

bool Caller::has_room(CallKind kind) {
  const Window& window = window_of(kind);
  if (!is_ordered(kind)) return window.sent.size() < kUnorderedWindow;
  return window.sent.empty() || window.ordinal - window.sent.begin()->second->ordinal < kOrderedWindow;
}

void Caller::pump() {
  for (Window& window : windows_) {
    while (!window.waiting.empty() && peer_.session && peer_.session->backlog() < kEnoughBacklog &&
           has_room(window.waiting.front()->kind)) {
      const std::shared_ptr<Call> call = std::move(window.waiting.front());
      window.waiting.pop_front();
      if (!call->answered) continue;
      call->number = peer_.core->next_number();
      call->ordinal = window.ordinal++;
      window.sent.emplace(call->number, call);
      transmit(*call);
    }
  }
}

void Caller::transmit(const Call& call) {
  // The peer may forget its answers to all calls below the floor.
  const std::uint64_t floor = window_of(call.kind).sent.begin()->first;
  peer_.session->send(FrameKind::call, Writer().put(call.number).put(floor).put(call.kind).raw(call.body).bytes());
}

void Caller::resend() {
  for (const Window& window : windows_) {
    for (const auto& [number, call] : window.sent) transmit(*call);
  }
  pump();
}

void Caller::on_answer(Session& session, Frame& frame) {
  const auto number = frame.body.get<std::uint64_t>();
  Answer answer{.session = &session, .frame = &frame};
  if (const auto fault = frame.body.get<Fault>(); fault != Fault{}) answer.error = read_error(frame.body, fault);
  for (Window& window : windows_) {
    if (const auto found = window.sent.find(number); found != window.sent.end()) {
      last_answer_ = Clock::now();
      const std::shared_ptr<Call> call = found->second;
      settle(*call, answer);
      return;
    }
  }
}

void Caller::settle(Call& call, const Answer& answer) {
  if (!call.answered) return;
  const auto answered = std::exchange(call.answered, nullptr);
  --unanswered_;
  window_of(call.kind).sent.erase(call.number);
  try {
    answered(answer);
  } catch (const Malformed& error) {
    answered({.error = error});
  }
}

void Caller::fail_if(const std::function<bool(const Call&)>& chosen, const Error& error) {
  std::vector<std::shared_ptr<Call>> calls;
  for (const Window& window : windows_) {
    for (const auto& [number, call] : window.sent) calls.push_back(call);
    calls.insert(calls.end(), window.waiting.begin(), window.waiting.end());
  }
  std::erase_if(calls, [&](const auto& call) { return !call->answered || !chosen(*call); });
  for (const std::shared_ptr<Call>& call : calls) settle(*call, {.error = error});
  for (Window& window : windows_) std::erase_if(window.waiting, [](const auto& call) { return !call->answered; });
}

void Caller::fail_all(const Error& error) {
  fail_if([](const Call&) { return true; }, error);
}

void Caller::fail_unrepeatable(const Error& error) {
  fail_if([](const Call& call) { return is_ordered(call.kind) && call.number != 0; }, error);
}

bool Caller::fail_older(Instant time, const Error& error) {
  bool any = false;
  fail_if(
      [&](const Call& call) {
        any |= call.made < time;
        return call.made < time && !call.persistent;
      },
      error);
  return any;
}

}  // namespace crossdock

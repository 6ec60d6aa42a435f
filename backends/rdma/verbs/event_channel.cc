#include "backends/rdma/verbs/event_channel.h"

#include <fcntl.h>

#include <vector>

namespace crossdock::verbs {

EventChannel::EventChannel(std::shared_ptr<Device> device)
    : device_(std::move(device)),
      channel_(device_->checked(ibv_create_comp_channel(device_->context.get()), "make a completion channel")),
      closed_in_child_(channel_->fd) {
  fcntl(channel_->fd, F_SETFL, O_NONBLOCK);
}

// Destroying a completion queue waits until its events are acknowledged. So its function is alive until then, and is
// copied because the call may itself destroy the queue.
void EventChannel::dispatch() {
  std::vector<std::function<void()>> calls;
  ibv_cq* queue = nullptr;
  for (void* on_event = nullptr; ibv_get_cq_event(channel_.get(), &queue, &on_event) == 0;
       ibv_ack_cq_events(queue, 1)) {
    if (on_event) calls.push_back(*static_cast<const std::function<void()>*>(on_event));
  }
  for (const auto& call : calls) call();
}

std::shared_ptr<CompletionChannel> Device::create_completion_channel() {
  return std::make_shared<EventChannel>(shared_from_this());
}

}  // namespace crossdock::verbs

#pragma once

// A CompletionChannel over libibverbs.

#include "backends/rdma/verbs/device.h"

namespace crossdock::verbs {

/// The context of each completion queue on the channel points to the function that its events call, or is null.
class EventChannel final : public CompletionChannel {
 public:
  explicit EventChannel(std::shared_ptr<Device> device);

  int descriptor() const override { return channel_->fd; }
  void dispatch() override;
  ibv_comp_channel* get() const { return channel_.get(); }

 private:
  std::shared_ptr<Device> device_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
  ClosedInChild closed_in_child_;
};

}  // namespace crossdock::verbs

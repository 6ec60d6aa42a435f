#pragma once

#include "engine/transport/link.h"

namespace crossdock {

/// A link on which a GPU of this process copies mapped memory. A channel queues its own copies on that GPU.
class GpuLink : public Link {
 public:
  using Link::Link;

  bool maps_memory() const final { return true; }
  virtual int device() const = 0;
  /// The most SMs that a copy kernel may take, or 0 if it may take them all.
  virtual unsigned max_sms() const = 0;
};

}  // namespace crossdock

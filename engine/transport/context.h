#pragma once

#include <memory>
#include <mutex>

#include "engine/device/staging.h"
#include "engine/os/executor.h"
#include "engine/os/settings.h"
#include "engine/wire/ticket.h"

namespace crossdock {

/// The settings and threads of an endpoint, as its backends and links use them. All of it outlives them.
struct BackendContext {
  Incarnation incarnation;
  const Settings& settings;
  os::Executor& loop;           ///< One thread, for control connections and small messages.
  os::Executor& workers;        ///< Several threads, for bulk data. Their steps never block.
  os::Executor& blocking_pool;  ///< One thread, for calls that may block: mapping, registering and freeing memory.
  os::Executor& connect_pool;   ///< Two threads, for making and ending connections, which may wait for the network.
  Staging& staging;
  /// Guards each buffer's `registrations`, which the endpoint's NIC backends share. It is a leaf lock.
  std::shared_ptr<std::mutex> registrations_mutex = std::make_shared<std::mutex>();
};

}  // namespace crossdock

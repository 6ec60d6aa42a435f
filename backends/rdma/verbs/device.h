#pragma once

// A Nic over libibverbs.

#include <infiniband/verbs.h>

#include <cerrno>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "backends/rdma/verbs.h"
#include "backends/rdma/verbs/fork.h"

namespace crossdock::verbs {

template <class T, auto release>
struct Releaser {
  void operator()(T* object) const { release(object); }
};

template <class T, auto release>
using Owned = std::unique_ptr<T, Releaser<T, release>>;

/// One open port.
class Device final : public VerbsNic, public std::enable_shared_from_this<Device> {
 public:
  explicit Device(VerbsOptions chosen);

  std::uint64_t largest_region() const override { return attributes.max_mr_size; }
  std::unique_ptr<MemoryRegion> register_memory(const MemoryRequest& request) override;
  std::unique_ptr<QueuePairs> create_queue_pairs(const QueueOptions& queue_options) override;
  std::shared_ptr<CompletionChannel> create_completion_channel() override;
  bool has_data_direct() const override { return !data_direct_folder_.empty(); }
  std::string data_direct_folder() const override { return data_direct_folder_; }
  int event_descriptor() const override { return context->async_fd; }
  void read_events() override;

  // Each new connection asks these three, because a port may come back with another address or partition.
  ibv_port_attr query_port() const;
  /// Throws Error if the port has no source now.
  VerbsSource source();
  std::uint16_t pkey_index(const ibv_port_attr& port) const;

  /// Throws "cannot <doing> on <device>: ...", with the remedy if locked memory may have run out.
  [[noreturn]] void fail(std::string_view doing, int number = errno) const;

  template <class T>
  T* checked(T* made, std::string_view doing) const {
    if (!made) fail(doing);
    return made;
  }

  const VerbsOptions options;
  Owned<ibv_context, ibv_close_device> context;
  Owned<ibv_pd, ibv_dealloc_pd> domain;
  ibv_device_attr attributes{};

 private:
  std::string data_direct_folder_;
  std::mutex source_mutex_;
  std::optional<VerbsSource> source_;  ///< Empty once an event may have changed it.
  std::optional<ClosedInChild> command_fd_;
  std::optional<ClosedInChild> event_fd_;
};

}  // namespace crossdock::verbs

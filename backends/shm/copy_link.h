#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/transport/fair_queue.h"
#include "engine/transport/mapped_backend.h"

namespace crossdock {

/// A link on which the holder's own threads copy. A large sub-transfer is shared out among the workers, chunk by chunk.
class CopyLink final : public Link {
 public:
  enum class Method : std::uint8_t {
    mapped,        ///< The owner's memory is mapped here.
    cross_memory,  ///< The kernel copies, by process_vm_writev and process_vm_readv.
  };

  CopyLink(const BackendContext& context, Method method);

  bool maps_memory() const override { return method_ == Method::mapped; }
  bool declines(const SubTransfer& sub_transfer) const override;
  Posted post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) override;
  bool copy_now(const SubTransfer& sub_transfer) const override { return copy(sub_transfer, 0, sub_transfer.nbytes()); }
  bool copies_runs() const override { return true; }
  bool copy_run(Action action, std::uint64_t local, std::uint64_t remote, std::uint64_t nbytes,
                const InflightCount& inflight) const noexcept override;

  /// Drops what is queued, after the endpoint's threads have stopped.
  void clear() { jobs_.take_all(); }

 private:
  struct Job {
    std::shared_ptr<const SubTransfer> sub_transfer;
    std::uint64_t taken = 0;  ///< Bytes that workers have taken to copy.
    std::atomic<std::uint64_t> copied = 0;
  };

  /// Returns false if the transfer is ending.
  bool copy(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t end) const;
  os::Next copy_next_chunk();

  const Method method_;
  std::vector<std::shared_ptr<os::Task>> tasks_;  ///< One for each worker.

  /// Small transfers read the members above from many threads, so those must not share a cache line with these.
  alignas(128) std::mutex mutex_;
  FairQueue<std::shared_ptr<Job>> jobs_;
  std::atomic<std::size_t> next_task_ = 0;
};

}  // namespace crossdock

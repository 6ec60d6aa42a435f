#pragma once

#include <map>
#include <memory>
#include <string>

#include "engine/rdma/nic.h"
#include "engine/rdma/nic_pairs.h"

namespace crossdock {

struct Core;
class NicSet;

/// The arguments of a `rail` call.
struct RailRequest {
  std::string transport;
  std::uint64_t epoch = 0;
  NicPair pair;
  std::uint8_t queues = 0;
  std::string card;

  std::string encode() const;
  static RailRequest read(Reader& in);
};

/// The owner's end of a rail, joined to the holder's. May block.
std::unique_ptr<QueuePairs> answer_rail(const NicSet& nics, const RailRequest& request);

/// The owner's ends of one holder's rails. They need no attention: the NICs serve them. Used under the endpoint's lock.
class ServedRails {
 public:
  /// Replaces any between the same NICs. Throws if there are too many.
  void add(Core& core, const RailRequest& request, std::unique_ptr<QueuePairs> queues);
  void close(Core& core, std::uint64_t up_to_epoch = -1ULL);
  /// Whether something may still land through one that was closed.
  bool closing() const { return token_.use_count() > 1; }
  std::size_t count() const { return rails_.size(); }

 private:
  struct Served {
    std::shared_ptr<void> token;  ///< Dropped after the queues.
    std::uint64_t epoch = 0;
    std::unique_ptr<QueuePairs> queues;
  };

  void discard(Core& core, Served rail);

  std::map<NicPair, Served> rails_;
  std::shared_ptr<void> token_;
};

}  // namespace crossdock

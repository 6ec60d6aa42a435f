#pragma once

// Gets the NIC keys that a sub-transfer lacks, on either side.

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "engine/rdma/key_handle.h"
#include "engine/rdma/nic_set.h"

namespace crossdock {

/// Returns the local buffers, indexed by the tags of the sub-transfer's local layout. Those of unused regions are null.
std::vector<std::shared_ptr<const Buffer>> local_buffers_of(const SubTransfer& sub_transfer);

/// Calls `visit(target, index)` for each of the owner's buffers that the sub-transfer may touch through these NICs,
/// perhaps more than once.
template <class Visit>
void visit_remote_buffers(const SubTransfer& sub_transfer, const NicSet& nics, const Visit& visit) {
  // Neighbouring patterns of one ticket are taken together, so that the work doesn't grow with the product of the two
  // layouts' patterns.
  const std::span<const Pattern> patterns = sub_transfer.remote.patterns();
  for (auto at = patterns.begin(); at != patterns.end();) {
    const std::uint32_t tag = at->tag;
    std::uint64_t low = at->low;
    std::uint64_t high = at->high;
    for (; at != patterns.end() && at->tag == tag; ++at) {
      low = std::min(low, at->low);
      high = std::max(high, at->high);
    }
    const Target& target = *sub_transfer.targets[tag];
    const auto visit_if_ours = [&](std::uint32_t index) {
      const auto* keys = dynamic_cast<const RemoteKeys*>(target.imports[index]);
      if (keys && keys->importer == &nics) visit(target, index);
    };
    const std::span<const Pattern> parts(target.located.find(low), target.located.find(high - 1) + 1);
    if (parts.size() > target.imports.size()) {
      for (std::uint32_t index = 0; index < target.imports.size(); ++index) visit_if_ours(index);
    } else {
      for (const Pattern& part : parts) visit_if_ours(part.tag);
    }
  }
}

/// A part of a RailLink. It takes a sub-transfer, gets the keys, and hands the sub-transfer back to the engine to be
/// routed again, because the link or the route may have changed meanwhile. Used under the peer's lock.
class KeyFetcher {
 public:
  /// `on_nics` is told the peer's NICs whenever the peer lists them.
  KeyFetcher(LinkHost& host, std::string_view transport, NicSet& nics,
             std::function<void(const std::vector<NicAddress>&)> on_nics)
      : host_(host), transport_(transport), nics_(nics), on_nics_(std::move(on_nics)) {}

  /// Registers the local memory with its nearest NICs, and with those in `also`.
  void register_local(const std::shared_ptr<const SubTransfer>& sub_transfer, NicMask also);
  /// Asks the owner for the keys of those of its NICs.
  void fetch_remote(const std::shared_ptr<const SubTransfer>& sub_transfer, NicMask wanted);
  /// Asks the owner to list its NICs again, by asking for keys that this side has.
  void ask_for_nics(const Target& target, std::uint32_t buffer);

  /// Returns nothing unless the sub-transfer is waiting here.
  std::optional<Instant> last_progress(const SubTransfer& sub_transfer) const;

 private:
  void on_registered(const SubTransfer& sub_transfer, const std::string& failure);
  void request(const std::shared_ptr<const SubTransfer>& sub_transfer, const Target& target, std::uint32_t buffer,
               KeyRequest asked);
  /// Returns whether the owner has finished registering.
  bool take_keys(const RemoteKeys& known, NicMask wanted, const RpcReply& reply);
  void call(const Target& target, std::uint32_t buffer, KeyRequest asked, RpcCallback callback);

  LinkHost& host_;
  const std::string_view transport_;
  NicSet& nics_;
  const std::function<void(const std::vector<NicAddress>&)> on_nics_;
  std::set<const SubTransfer*> registering_;
  std::set<const SubTransfer*> fetching_;
};

}  // namespace crossdock

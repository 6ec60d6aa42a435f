#include "engine/channel/owner_end.h"

#include <algorithm>

#include "engine/os/cursor.h"
#include "engine/os/system.h"
#include "engine/rdma/nic_backend.h"

namespace crossdock {
namespace {

std::span<std::uint64_t> locate_counters(const Export& exported, const AttachCall::Counters& counters) {
  const auto [address, tag] = locate_word(exported.layout, counters.offset);
  const std::uint64_t adjacent = Cursor(exported.layout, counters.offset).left() / sizeof(std::uint64_t);
  if (counters.count == 0 || counters.count > adjacent || exported.places[tag].on_gpu()) {
    throw Error(Fault::access_denied, "the counters are not adjacent words of their owner's host memory");
  }
  return {os::pointer<std::uint64_t>(address), counters.count};
}

/// It stays inside the guards of the target's tickets for as long as its queue pair exists. A revoke closes a guard,
/// which wakes it, and waits until it has left. So the fence needs nothing of the holder, and no other ticket is hit.
class OwnerEnd final : public TargetEnd {
 public:
  OwnerEnd(TargetEnds& ends, const ChannelTable& channels, AttachCall arguments, Exports tickets,
           std::span<std::uint64_t> counters)
      : TargetEnd(ends, TargetSide::owner, arguments.id),
        channels_(channels),
        arguments_(std::move(arguments)),
        tickets_(std::move(tickets)),
        counters_(counters) {}

  /// Returns nothing until the end is attached, and throws if it has been stopped instead.
  std::optional<std::string> reply() const {
    if (const std::optional<Error> why = reason()) throw Error(*why);
    return attached_ ? std::optional(reply_.encode()) : std::nullopt;
  }

 private:
  void serve() override {
    if (!attached_) {
      for (const auto& ticket : tickets_) inside_.push_back(AccessGuard::enter({ticket, &ticket->guard}, this));
    }
    if (std::ranges::any_of(tickets_, [](const auto& ticket) { return ticket->guard.closed(); })) {
      throw ends().pairing().endpoint().ticket_refusal();
    }
    if (attached_) return;
    reply_ = attach();
    attached_ = true;
  }

  AttachReply attach() {
    if (!counters_.empty()) {
      channel_ = channels_.counting(os::address_of(counters_.data()), counters_.size_bytes());
      if (!channel_) {
        throw Error(Fault::access_denied, "no channel of the owner's has those counters; it must call add_counters");
      }
    }
    const AttachReply reply = arguments_.connection ? connect(*arguments_.connection) : AttachReply{};
    if (channel_) channel_->add_holder(std::static_pointer_cast<TargetEnd>(shared_from_this()), receiver_.get());
    return reply;
  }

  AttachReply connect(const AttachCall::Connection& holder) {
    Backend* backend = ends().pairing().endpoint().backends().find(holder.transport);
    NicSet* nics = backend ? nics_of(*backend) : nullptr;
    if (!nics || holder.nic >= nics->addresses().size()) throw Malformed("no such NIC");
    Nic& nic = *nics->port(holder.nic).nic;
    queue_pair_ =
        nic.create_queue_pairs(channel_ ? polled_queue_options(ends().peer().context().settings, NicReceiver::kDepth)
                                        : QueueOptions{.depth = 1, .served = true});
    queue_pair_->connect(holder.address);
    AttachReply reply{queue_pair_->address()};
    if (!channel_) return reply;
    receiver_ = std::make_unique<NicReceiver>(std::move(queue_pair_), counters_);
    // With Data Direct, the bytes and the completion leave the NIC by different PCIe links.
    reply.needs_flush = std::ranges::any_of(tickets_.front()->places, [&](const Place& place) {
      return place.on_gpu() && (nic.has_data_direct() || !gpu().orders_nic_writes(place.device));
    });
    return reply;
  }

  bool lingers() override {
    if (channel_) std::exchange(channel_, nullptr)->remove_holder(*this);
    return receiver_ && receiver_->has_unheard_counts();
  }

  bool release() override {
    receiver_.reset();
    queue_pair_.reset();
    inside_.clear();
    tickets_.clear();
    return false;
  }

  const ChannelTable& channels_;
  const AttachCall arguments_;
  Exports tickets_;  ///< That of the memory, and then any of the counters.
  const std::span<std::uint64_t> counters_;
  std::shared_ptr<ChannelState> channel_;
  AttachReply reply_;
  std::atomic<bool> attached_ = false;

  /// These are before the queue pair, so that they are left only once it has been destroyed.
  std::vector<AccessGuard::Ref> inside_;
  std::unique_ptr<QueuePairs> queue_pair_;  ///< If the target has no counters, nothing needs to poll it.
  std::unique_ptr<NicReceiver> receiver_;
};

std::shared_ptr<OwnerEnd> make_owner_end(TargetEnds& ends, const ExportTable& exports, const ChannelTable& channels,
                                         const AttachCall& arguments) {
  const auto admit = [&](const TicketProof& ticket) {
    return exports.admit(ticket, ends.pairing().their_proofs(), Access::write);
  };
  Exports tickets{admit(arguments.ticket)};
  std::span<std::uint64_t> counters;
  if (arguments.counters) {
    counters = locate_counters(*tickets.emplace_back(admit(arguments.counters->ticket)), *arguments.counters);
  }
  auto end = std::make_shared<OwnerEnd>(ends, channels, arguments, std::move(tickets), counters);
  ends.add(end);
  end->wake();
  return end;
}

}  // namespace

void attach_owner_end(TargetEnds& ends, const ExportTable& exports, const ChannelTable& channels,
                      const IncomingCall& call, const AttachCall& arguments) {
  // The holder repeats its call if the control connection breaks.
  auto end = std::static_pointer_cast<OwnerEnd>(ends.find(TargetSide::owner, arguments.id));
  if (!end) end = make_owner_end(ends, exports, channels, arguments);
  ends.pairing().server().reply_when(call, [end] { return end->reply(); });
}

}  // namespace crossdock

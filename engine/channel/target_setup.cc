#include "engine/channel/target_setup.h"

#include <algorithm>

#include "engine/channel/await_route.h"
#include "engine/channel/holder_end.h"
#include "engine/channel/source_keys.h"
#include "engine/os/cursor.h"
#include "engine/os/interruptible_wait.h"
#include "engine/os/system.h"
#include "engine/rdma/nic_backend.h"

namespace crossdock {
namespace {

/// Where one run of a ticket lies, on the best route to it.
struct LocatedRun {
  std::shared_ptr<const TicketRoute> ticket;
  std::uint32_t buffer_index = 0;
  std::uint64_t address = 0;

  const BufferRoute& buffer() const { return *ticket->buffers[buffer_index]; }
};

/// Stops an end that is dropped before its target has been handed to the channel.
struct StopEnd {
  void operator()(HolderEnd* end) const { end->stop({Fault::peer_lost, "it has given the target up"}); }
};

class TargetSetup {
 public:
  TargetSetup(ChannelState& channel, TargetEnds& ends, const RemoteSpan& memory, const RemoteSpan& counters)
      : channel_(channel),
        endpoint_(channel.endpoint()),
        ends_(ends),
        spans_(std::make_shared<TargetSpans>(ends.peer().share(ends.send()), memory, counters)) {}

  Channel::TargetId run() {
    confirm(spans_->memory);
    if (spans_->counters.nbytes() > 0) confirm(spans_->counters);
    const LocatedRun run = locate(spans_->memory, channel_.options().place);
    const Route& route = run.buffer().route;
    if (!route.link) throw Error(Fault::no_route, run.buffer().refusal);

    Backend& backend = endpoint_.backends()[run.buffer().rank];
    std::string nic_failure;
    if (NicSet* nics = route.memory ? nics_of(backend) : nullptr) {
      if (const auto id = try_nics(*nics, run, nic_failure)) return *id;
    }
    const Channel::TargetId id = add_without_nic(run);
    if (!nic_failure.empty()) {
      const std::scoped_lock lock(ends_.peer().mutex());
      ends_.peer().warn(fmt::format("a channel to {} uses ordinary transfers, because it can't use {}: {}",
                                    ends_.peer().label(), backend.name(), nic_failure));
    }
    return id;
  }

 private:
  // An empty write has the owner confirm the ticket. It also waits until no failed write can land any more.
  void confirm(const RemoteSpan& span) const {
    start_transfer(SpanWrite({}, nullptr, std::make_shared<TargetSpans>(spans_->send, span))).wait();
  }

  LocatedRun locate(const RemoteSpan& span, Place local) const {
    auto ticket = await_route(endpoint_, ends_.send(), remote_of(span), local, Access::write);
    const Cursor cursor(ticket->located, offset_of(span));
    if (cursor.left() < span.nbytes()) {
      throw std::invalid_argument("a channel's target and counters must each be contiguous in their owner's memory");
    }
    return {std::move(ticket), cursor.tag(), cursor.address()};
  }

  std::unique_ptr<ChannelState::Target> make_target(std::string_view path) const {
    auto target = std::make_unique<ChannelState::Target>();
    target->nbytes = spans_->memory.nbytes();
    target->counters = static_cast<std::uint32_t>(spans_->counters.nbytes() / sizeof(std::uint64_t));
    target->spans = spans_;
    target->remotes = {remote_of(spans_->memory).get(),
                       target->counters > 0 ? remote_of(spans_->counters).get() : nullptr};
    target->path = path;
    return target;
  }

  /// Makes an end, and stops it unless `add` returns.
  Channel::TargetId with_end(const std::function<Channel::TargetId(HolderEnd&)>& add) const {
    const std::shared_ptr<HolderEnd> end = HolderEnd::make(ends_);
    std::unique_ptr<HolderEnd, StopEnd> unfinished(end.get());
    const Channel::TargetId id = add(*end);
    std::ignore = unfinished.release();
    return id;
  }

  Channel::TargetId add_without_nic(const LocatedRun& run) const {
    const auto* link = dynamic_cast<const GpuLink*>(run.buffer().route.link);
    std::unique_ptr<ChannelState::Target> target = make_target(link ? "gpu" : "transfers");
    return with_end([&](HolderEnd& end) {
      end.attach(*spans_, {});
      if (link) target->mapped = map_for_gpu(run, *link);
      return end.hand_over(channel_, std::move(target));
    });
  }

  std::shared_ptr<const MappedTarget> map_for_gpu(const LocatedRun& run, const GpuLink& link) const {
    const auto mapped = std::make_shared<MappedTarget>(run.ticket, &link, run.address - offset_of(spans_->memory));
    if (spans_->counters.nbytes() == 0) return mapped;
    const LocatedRun counters = locate(spans_->counters, {});
    const Route& route = counters.buffer().route;
    if (route.link && route.link->maps_memory() && route.native_atomics) {
      mapped->counters_route = counters.ticket;
      mapped->counters = counters.address;
    }
    return mapped;
  }

  /// Returns nothing, and says why, if no pair of NICs will do.
  std::optional<Channel::TargetId> try_nics(NicSet& nics, const LocatedRun& run, std::string& failure) const {
    const auto attempt = [&](const std::function<void()>& function) {
      try {
        function();
        return true;
      } catch (const Error& error) {
        if (error.fault() != Fault::failed && error.fault() != Fault::no_route) throw;
        failure = error.what();
        return false;
      }
    };
    std::vector<NicPair> pairs;
    attempt([&] { pairs = rank_pairs(nics, keys_of(*run.ticket, run.buffer_index)); });
    std::optional<Channel::TargetId> id;
    for (const NicPair pair : pairs) {
      if (attempt([&] { id = add_with_nic(nics, pair, run); })) break;
    }
    if (!id && failure.empty()) failure = "no NIC of this endpoint's matches one of the peer's";
    return id;
  }

  // The nearest pairs come first. A channel's targets take turns among those that are equally near.
  std::vector<NicPair> rank_pairs(NicSet& nics, const RemoteKeys& theirs) const {
    Affinity affinity{.theirs = theirs.distances, .theirs_usable = theirs.present()};
    if (const auto sources = channel_.sources(); !sources.empty()) {
      affinity.ours = register_source(endpoint_, nics, sources.front().second)->distances;
    }
    const std::set<NicPair> candidates = pairs_for(nics.addresses(), theirs.addresses, affinity);
    const std::vector<ChannelState::NicId> in_use = channel_.nics_in_use();
    // Many processes of one host would otherwise all begin with the first NIC.
    const auto first = static_cast<std::uint64_t>(endpoint_.incarnation()) % nics.addresses().size();
    std::vector<NicPair> pairs(candidates.begin(), candidates.end());
    std::ranges::stable_sort(pairs, {}, [&](NicPair pair) {
      return std::tuple(affinity.cost(pair), std::ranges::count(in_use, ChannelState::NicId(&nics, pair.ours)),
                        (pair.ours + first) % nics.addresses().size());
    });
    return pairs;
  }

  Channel::TargetId add_with_nic(NicSet& nics, NicPair pair, const LocatedRun& run) const {
    std::map<Channel::SourceId, KeyTable> keys;
    for (const auto& [id, source] : channel_.sources()) keys[id] = source_keys(endpoint_, nics, pair.ours, source);
    const std::uint64_t nbytes = spans_->memory.nbytes();
    Nic& nic = *nics.port(pair.ours).nic;
    NicSender::Parts parts{nics, pair.ours,
                           nic.create_queue_pairs(polled_queue_options(endpoint_.settings(), NicSender::kDepth)),
                           KeyTable(keys_of(*run.ticket, run.buffer_index), pair.theirs, run.address, nbytes), nbytes};
    return with_end([&](HolderEnd& end) {
      const std::string transport(run.buffer().route.link->transport());
      const AttachReply reply = end.attach(*spans_, {{transport, pair.theirs, parts.queue_pair->address()}});
      parts.queue_pair->connect(reply.address);
      probe(*parts.queue_pair, end);
      if (reply.needs_flush) parts.flush = make_scratch(nic);
      std::unique_ptr<ChannelState::Target> target = make_target("nic");
      target->nic = std::make_unique<NicSender>(std::move(parts), channel_.options(), endpoint_.settings().timeout);
      return end.hand_over(channel_, std::move(target), keys);
    });
  }

  static std::shared_ptr<NicSender::Scratch> make_scratch(Nic& nic) {
    auto scratch = std::make_shared<NicSender::Scratch>();
    scratch->page.exclude_from_fork();
    scratch->region = nic.register_memory({os::address_of(scratch->page.data()), scratch->page.size()});
    return scratch;
  }

  // Two NICs may accept each other's address and still be on separate networks.
  void probe(QueuePairs& queue_pair, const HolderEnd& end) const {
    const Duration longest = RailTimeouts(endpoint_.settings(), false).stall;
    const WorkRequest empty;
    queue_pair.post(0, {&empty, 1}, {}, {});
    Completion completion;
    const bool answered = poll_interruptibly(longest, [&] { return queue_pair.poll({&completion, 1}) > 0; });
    if (const std::optional<Error> why = end.reason()) throw Error(*why);
    if (!answered) throw Error(Fault::failed, fmt::format("nothing was acknowledged for {}", in_seconds(longest)));
    if (completion.kind != Completion::Kind::done) throw Error(Fault::failed, completion.reason);
  }

  ChannelState& channel_;
  const LocalEndpoint& endpoint_;
  TargetEnds& ends_;
  const std::shared_ptr<const TargetSpans> spans_;
};

}  // namespace

Channel::TargetId set_up_target(ChannelState& channel, TargetEnds& ends, const RemoteSpan& memory,
                                const RemoteSpan& counters) {
  return TargetSetup(channel, ends, memory, counters).run();
}

}  // namespace crossdock

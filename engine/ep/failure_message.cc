#include "engine/ep/failure_message.h"

#include "engine/os/clock.h"
#include "engine/os/text.h"

namespace crossdock::ep {

Error error_for(const Failure& failure, const Shape& shape, std::int64_t num_experts,
                const std::string& transfer_error) {
  using Cause = Failure::Cause;
  const std::string who = fmt::format("rank {}", failure.rank);
  const std::string advice = ". The group has stopped: close it, or call rejoin() on every rank";
  switch (failure.cause) {
    case Cause::silent:
      return {Fault::timeout,
              fmt::format("{} kept rank {} waiting for {}; it may be stopped, cut off, or not making the same calls{}",
                          who, failure.reporter, in_seconds(Duration(shape.timeout_ns)), advice)};
    case Cause::late:
      return {Fault::timeout, fmt::format("{} kept rank {} waiting for as long as the process group's timeout; it "
                                          "answers heartbeats, so it is late, or not making the same calls{}",
                                          who, failure.reporter, advice)};
    case Cause::gone:
      return {Fault::peer_lost,
              fmt::format("{} has died, or has left the group{}{}", who,
                          transfer_error.empty() ? "" : fmt::format(" ({})", transfer_error), advice)};
    case Cause::bad_expert:
      return {Fault::failed, fmt::format("{} gave an expert id outside -1 to {}{}", who, num_experts - 1, advice)};
    case Cause::too_many_rows:
      return {
          Fault::failed,
          fmt::format("{} got more rows than it has room for, as when num_worst_tokens is too small{}", who, advice)};
    case Cause::overlapped:
      return {Fault::failed, fmt::format("{} replayed a graph while a call was in flight{}", who, advice)};
    case Cause::abandoned:
      return {Fault::failed,
              fmt::format("{} abandoned a call: it was interrupted, or never waited for{}", who, advice)};
    case Cause::masked:
      return {Fault::timeout,
              fmt::format("{} was too slow, and rank {} has masked it{}", who, failure.reporter, advice)};
    default:
      return {
          Fault::failed,
          fmt::format("{} and rank {} made different calls, gave different shapes, or combined different dispatches; "
                      "for a backward pass, all ranks must require the same gradients and checkpoint the same calls{}",
                      who, failure.reporter, advice)};
  }
}

}  // namespace crossdock::ep

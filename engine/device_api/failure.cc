#include "engine/device_api/failure.h"

#include "engine/os/text.h"

namespace crossdock::device_api {
namespace {

using protocol::Refusal;

std::string range_text(const protocol::Report& report, std::string_view memory, u64 size) {
  return fmt::format("a kernel's put has {} bytes at offset {}, which is outside {} ({} bytes)",
                     group_digits(report.second), group_digits(report.first), memory, group_digits(size));
}

// A kernel doesn't say whom it waits for, so the message of a timeout gives the likely causes.
Error timeout_of(std::string message, const KernelMemory& memory, const Proxy& proxy) {
  bool copies_on_gpu = false;
  for (std::uint32_t index = 0; index < proxy.peer_count(); ++index) {
    const ProxyPeer& peer = proxy.peer(index);
    if (const auto why = proxy.error_of(peer)) return {Fault::timeout, fmt::format("{}; {}", message, why->what())};
    copies_on_gpu |= peer.path == "gpu";
  }
  if (copies_on_gpu) message += "; a copy within one GPU needs room on an SM";
  if (memory.place().on_gpu()) {
    message +=
        "; while a kernel waits, copies are held up by `.cpu()`, by another kernel's first launch and by freeing "
        "memory";
  }
  return {Fault::timeout, message};
}

[[noreturn]] void throw_for_peer(const protocol::Report& report, const ProxyPeer& peer, const Proxy& proxy) {
  switch (static_cast<Refusal>(report.refusal)) {
    case Refusal::bad_target:
      throw std::invalid_argument(range_text(report, "the ticket of " + peer.label, peer.entry.nbytes));
    case Refusal::bad_peer_signal:
      throw std::invalid_argument(
          fmt::format("a kernel's put adds {} to signal {} of {}, which has {} signals; a put may add from 1 to {}",
                      report.second, report.first, peer.label, peer.entry.signal_count, protocol::kMaxAdd));
    case Refusal::queue_full:
      throw Error(Fault::limit_exceeded,
                  fmt::format("a kernel's put to {} found no room in the proxy's queue in time", peer.label));
    default:
      throw proxy.error_of(peer).value_or(Error(Fault::failed, peer.label + " can't be reached any more"));
  }
}

}  // namespace

void throw_any_failure(const KernelMemory& memory, const Proxy& proxy) {
  if (const std::optional<Error> error = proxy.error()) throw Error(*error);
  const protocol::Report& shared = memory.host_words().report;
  const protocol::Report report{device::load_acquire(&shared.refusal), device::load_relaxed(&shared.subject),
                                device::load_relaxed(&shared.first), device::load_relaxed(&shared.second)};
  switch (static_cast<Refusal>(report.refusal)) {
    case Refusal::none:
      // The report follows the flag by a moment.
      if (device::load_acquire(&memory.host_words().stopping) == 0) return;
      throw Error(Fault::failed, "a kernel's call has failed; check again once the kernel has ended");
    case Refusal::bad_source:
      throw std::invalid_argument(range_text(report, "the channel's buffer", memory.source_bytes()));
    case Refusal::bad_own_signal:
      throw std::invalid_argument(
          fmt::format("a kernel waits for signal {}, and the channel has {} signals", report.subject, report.first));
    case Refusal::wait_timeout:
      throw timeout_of(fmt::format("signal {} was still {}, not {}, at a kernel's deadline", report.subject,
                                   report.second, report.first),
                       memory, proxy);
    case Refusal::flush_timeout:
      throw timeout_of("puts were still on their way at the deadline of a kernel's flush", memory, proxy);
    default:
      break;
  }
  if (static_cast<Refusal>(report.refusal) == Refusal::bad_peer || report.subject >= proxy.peer_count()) {
    throw std::invalid_argument(
        fmt::format("a kernel's put is for peer {}, and the channel had {} peers", report.subject, report.first));
  }
  throw_for_peer(report, proxy.peer(static_cast<std::uint32_t>(report.subject)), proxy);
}

}  // namespace crossdock::device_api

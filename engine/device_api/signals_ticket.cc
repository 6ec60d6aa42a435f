#include "engine/device_api/signals_ticket.h"

#include <algorithm>

#include "engine/device/gpu.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::device_api {
namespace {

constexpr std::string_view kSignalsMark = "crossdock.signals\n";

// Between GPUs that only PCIe joins, an atomic is a read and then a write.
bool adds_atomically(Place place, std::string_view owner_uuid) {
  if (!place.on_gpu()) return owner_uuid.empty();
  const auto owner = std::ranges::find(gpu().devices(), owner_uuid, &GpuInfo::uuid);
  if (owner == gpu().devices().end()) return false;
  return owner->index == place.device || gpu().has_peer_atomics(place.device, owner->index);
}

}  // namespace

std::string export_signals(Endpoint& endpoint, const KernelMemory& memory) {
  const Place place = memory.place();
  const std::string uuid = place.on_gpu() ? gpu().devices()[static_cast<std::size_t>(place.device)].uuid : "";
  const std::string description =
      fmt::format("{}{}\n{}", kSignalsMark, uuid, endpoint.export_span(memory.mapped_signals()));
  return endpoint.export_span(memory.counted_signals(), Access::read_write, {}, description);
}

Remote open_signals(Endpoint& endpoint, std::string_view ticket) {
  Remote signals = endpoint.open(ticket);
  const std::string_view description = signals.description();
  if (!description.starts_with(kSignalsMark) || description.find('\n', kSignalsMark.size()) == std::string_view::npos) {
    throw std::invalid_argument("the second ticket must be the `signals_ticket` of the peer's device channel");
  }
  return signals;
}

std::optional<Loan> map_signals(Endpoint& endpoint, const Remote& signals, Place place) {
  const std::string_view rest = signals.description().substr(kSignalsMark.size());
  const std::size_t end_of_uuid = rest.find('\n');
  if (!adds_atomically(place, rest.substr(0, end_of_uuid))) return {};
  const Remote words = endpoint.open(rest.substr(end_of_uuid + 1));
  if (peer_of(words) != peer_of(signals) || words.nbytes() != signals.nbytes()) {
    throw std::invalid_argument("the ticket of the peer's signals is damaged");
  }
  std::optional<Loan> loan = endpoint.map(words, place);
  return loan && os::address_of(loan->data()) % sizeof(u64) == 0 ? loan : std::nullopt;
}

}  // namespace crossdock::device_api

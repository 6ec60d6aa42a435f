#pragma once

#include "bindings/nixl/abi.h"
#include "crossdock/endpoint.h"

namespace crossdock::nixl {

/// Memory that this agent has registered.
struct Registered final : Metadata {
  Registered(Region made, std::uint64_t address, std::string exported)
      : Metadata(true), region(std::move(made)), base(address), ticket(std::move(exported)) {}

  Region region;
  std::uint64_t base;
  std::string ticket;
};

/// Memory that any agent has, as a target. Descriptors name it by its owner's addresses.
struct Opened final : Metadata {
  Opened(Remote made, std::uint64_t address) : Metadata(false), remote(std::move(made)), base(address) {}

  Remote remote;
  std::uint64_t base;
};

/// All of a request's descriptors, as one transfer's two sides. Throws std::invalid_argument if they don't match.
std::pair<Span, RemoteSpan> spans_of(const List& local, const List& remote);

}  // namespace crossdock::nixl

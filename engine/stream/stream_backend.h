#pragma once

#include <functional>
#include <memory>

#include "engine/transport/backend.h"

namespace crossdock {

/// Returns the bytes that a socket to a peer's listener must carry first. The argument is the number of descriptors
/// that the backend sends with those bytes.
using Greeting = std::function<std::string(std::size_t)>;

/// A backend that carries bytes in order, as tcp, ucx and nccl do.
///
/// The backend implements `dial` and `accept`, which each return a Stream. This folder turns reads and writes into
/// messages on those streams, and takes care of slicing, GPU staging and retries.
class StreamBackend : public Backend, public Messaging {
 public:
  struct Options {
    std::string_view path;      ///< What `Transfer::path` says. It must be a string literal.
    unsigned bulk_streams = 1;  ///< How many streams to one peer carry large transfers.
    /// How many streams in a row may fail, to a peer that replies to calls, before the next transport takes over.
    unsigned attempts = 8;
    /// Whether a stream can hang while the control connection works. A silent stream then counts as failed.
    bool may_stall = false;
  };

  StreamBackend(std::string_view name, const Options& options) : Backend(name), options_(options) {}

  /// Connects to one of the peer's listeners, and sends the greeting. It must not block, and several threads may call
  /// it at once. If the backend can't work for now, this call or the stream throws the fault `no_route`.
  virtual std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) = 0;

  const Options& options() const { return options_; }
  Messaging* messaging() final { return this; }
  std::unique_ptr<PeerLink> make_link(LinkHost& host) final;

 private:
  Options options_;
};

}  // namespace crossdock

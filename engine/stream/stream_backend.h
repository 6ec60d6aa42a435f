#pragma once

#include <memory>

#include "engine/transport/backend.h"

namespace crossdock {

/// A backend that carries bytes in order, as tcp, ucx and nccl do.
///
/// The backend implements `dial` and `accept`, which each return a Stream. This folder turns reads and writes into
/// messages on those streams, and takes care of slicing, GPU staging and retries.
class StreamBackend : public Backend, public Messaging {
 public:
  struct Options {
    std::string_view path;      ///< What `Transfer::path` says. It must be a string literal.
    unsigned bulk_streams = 1;  ///< How many streams to one peer carry large transfers.
    /// If not 0, a link adds streams up to this number, as long as they raise its rate.
    unsigned max_bulk_streams = 0;
    /// How many streams in a row may fail, to a peer that replies to calls, before the next transport takes over.
    unsigned attempts = 8;
    /// Whether a stream can hang while the control connection works. A silent stream then counts as failed.
    bool may_stall = false;
    /// Whether streams cross a network, which may be slower than the codec. Those with a side channel never compress.
    bool may_compress = false;
  };

  StreamBackend(std::string_view name, const Options& options) : Backend(name), options_(options) {}

  const Options& options() const { return options_; }
  Messaging* messaging() final { return this; }
  std::unique_ptr<PeerLink> make_link(LinkHost& host) final;

 private:
  Options options_;
};

}  // namespace crossdock

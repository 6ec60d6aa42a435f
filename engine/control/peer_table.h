#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/control/pairing.h"
#include "engine/os/sweep.h"

namespace crossdock {

/// Finds an endpoint's peers by incarnation. It keeps none of them alive: their sessions, tickets, transfers and
/// handles do. Thread-safe, with a leaf lock.
class PeerTable {
 public:
  /// Makes all the parts of a new peer, and returns its pairing. It takes no lock.
  using Factory =
      std::function<std::shared_ptr<Pairing>(Incarnation, const std::string& name, const std::string& address)>;

  explicit PeerTable(Factory factory) : factory_(std::move(factory)) {}

  /// Null if the peer is not known.
  std::shared_ptr<Pairing> find(Incarnation incarnation) const;
  std::shared_ptr<Pairing> find_or_make(Incarnation incarnation, const std::string& name, const std::string& address);
  std::vector<std::shared_ptr<Pairing>> all() const;

 private:
  Factory factory_;
  mutable std::mutex mutex_;
  std::unordered_map<Incarnation, std::weak_ptr<Pairing>> peers_;
  AmortizedSweep sweep_;
};

}  // namespace crossdock

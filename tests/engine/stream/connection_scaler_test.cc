// Tests the scaler in simulated time, on a network that hashes each new connection to one of its paths.

#include "engine/stream/connection_scaler.h"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

namespace crossdock {
namespace {

class HashedPaths {
 public:
  HashedPaths(unsigned path_count, unsigned seed, unsigned most = 32)
      : scaler(2, most), paths(path_count), random_(seed) {}

  /// Returns the mean rate, as a multiple of one path's.
  double run_for(Duration time) {
    double sum = 0;
    double connections = 0;
    for (Duration passed{}; passed < time; passed += 2ms) {
      hashes_.resize(std::min<std::size_t>(hashes_.size(), scaler.kept()));
      for (; hashes_.size() < scaler.active(); ++dialled) hashes_.push_back(random_());
      std::set<std::uint64_t> used;
      for (unsigned index = 0; index < scaler.active(); ++index) used.insert(hashes_[index] % paths);
      if (passed % 100ms == 0ms) speed_ = 1 + drift * (static_cast<double>(random_() % 201) / 100 - 1);
      const double rate = static_cast<double>(used.size()) * speed_;
      scaler.add({static_cast<std::uint64_t>(rate * bytes_per_step), 2ms, backlog, true, 20ms});
      sum += rate;
      connections += scaler.active();
    }
    mean_connections = connections / static_cast<double>(time / 2ms);
    return sum / static_cast<double>(time / 2ms);
  }

  ConnectionScaler scaler;
  unsigned paths;
  double bytes_per_step = 1e6;
  double drift = 0;  ///< The rate is off by up to this fraction, for 100 ms at a time.
  bool backlog = true;
  unsigned dialled = 0;
  double mean_connections = 0;

 private:
  std::mt19937 random_;
  std::vector<std::uint64_t> hashes_;
  double speed_ = 1;
};

TEST(ConnectionScaler, FindsMostPathsWhateverTheHashes) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    EXPECT_GT(HashedPaths(4, seed).run_for(3s), 2.9) << seed;
    EXPECT_GT(HashedPaths(16, seed).run_for(3s), 8) << seed;
  }
}

TEST(ConnectionScaler, KeepsFewConnectionsWhereMoreDoNotHelp) {
  HashedPaths network(1, 0);
  network.run_for(60s);
  EXPECT_LT(network.mean_connections, 2.2);
  EXPECT_LT(network.dialled, 70U);
}

TEST(ConnectionScaler, ADriftingRateLeavesFewConnections) {
  for (unsigned seed = 0; seed < 5; ++seed) {
    HashedPaths network(1, seed);
    network.drift = 0.2;
    network.run_for(30s);
    EXPECT_LT(network.mean_connections, 5) << seed;
  }
}

TEST(ConnectionScaler, GivesConnectionsUpOnceTheyStopHelping) {
  HashedPaths network(8, 0);
  network.run_for(3s);
  EXPECT_GT(network.mean_connections, 10);
  network.paths = 1;
  network.run_for(10s);
  network.run_for(10s);
  EXPECT_LT(network.mean_connections, 3);
}

TEST(ConnectionScaler, TriesAgainAtOnceWhenTheRateCollapses) {
  HashedPaths network(1, 0);
  network.run_for(40s);
  network.paths = 16;
  network.bytes_per_step /= 10;
  EXPECT_GT(network.run_for(2s), 8);
}

TEST(ConnectionScaler, StaysWithinItsCap) {
  HashedPaths network(64, 0, 5);
  for (int count = 0; count < 100; ++count) {
    network.run_for(50ms);
    EXPECT_LE(network.scaler.kept(), 5U);
  }
  EXPECT_EQ(network.scaler.kept(), 5U);
}

TEST(ConnectionScaler, AddsNoConnectionThatWouldHaveNoWork) {
  HashedPaths network(4, 0);
  network.backlog = false;
  network.run_for(5s);
  EXPECT_EQ(network.dialled, 2U);
}

}  // namespace
}  // namespace crossdock

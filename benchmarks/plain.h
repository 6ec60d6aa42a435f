#pragma once

// The workload and the timing that the bare loops share. Each program takes POOL_BYTES BLOCK_BYTES BLOCKS. It prints a
// line for each loop and operation, with the loop, the operation and the seconds between tabs.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

namespace plain {

using Ids = std::vector<std::uint64_t>;

inline constexpr unsigned kSets = 8;

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::perror(what);
  std::_Exit(1);
}

struct Workload {
  Workload(int count, char** arguments) {
    require(count == 4, "arguments");
    pool = std::stoull(arguments[1]);
    size = std::stoull(arguments[2]);
    blocks = std::stoull(arguments[3]);
  }

  Ids random_ids(unsigned seed) const {
    Ids ids(pool / size);
    std::iota(ids.begin(), ids.end(), 0);
    std::shuffle(ids.begin(), ids.end(), std::mt19937(seed));
    ids.resize(blocks);
    return ids;
  }

  /// Prints the median time of `move(our ids, their ids)`. The rounds cycle through a few sets of ids, as they do for
  /// the engines.
  template <class Move>
  void report(const char* loop, bool writes, unsigned rounds, const Move& move) const {
    std::vector<std::pair<Ids, Ids>> id_sets;
    for (unsigned set = 0; set < kSets; ++set) id_sets.emplace_back(random_ids(set), random_ids(kSets + set));
    std::vector<double> times;
    for (unsigned round = 0; round < rounds; ++round) {
      const auto& [ours, theirs] = id_sets[round % kSets];
      const auto start = std::chrono::steady_clock::now();
      move(ours, theirs);
      times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::sort(times.begin(), times.end());
    std::printf("%s\t%s\t%.9f\n", loop, writes ? "write" : "read", times[rounds / 2]);
  }

  std::uint64_t pool;
  std::uint64_t size;
  std::uint64_t blocks;
};

}  // namespace plain

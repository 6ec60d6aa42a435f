#pragma once

// What the bare loops share. Each program takes POOL_BYTES BLOCK_BYTES BLOCKS, and prints "loop, op, seconds".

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

  Ids pick(unsigned seed) const {
    Ids ids(pool / size);
    std::iota(ids.begin(), ids.end(), 0);
    std::shuffle(ids.begin(), ids.end(), std::mt19937(seed));
    ids.resize(blocks);
    return ids;
  }

  /// Prints the median time of `move(our ids, their ids)`, with the same few sets of ids in turn as the engines get.
  template <class Move>
  void report(const char* loop, bool writes, unsigned rounds, const Move& move) const {
    std::vector<std::pair<Ids, Ids>> picks;
    for (unsigned set = 0; set < kSets; ++set) picks.emplace_back(pick(set), pick(kSets + set));
    std::vector<double> times;
    for (unsigned round = 0; round < rounds; ++round) {
      const auto& [ours, theirs] = picks[round % kSets];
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

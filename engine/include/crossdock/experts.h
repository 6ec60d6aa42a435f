#pragma once

// Expert-parallel dispatch and combine. docs/experts.md says what they do.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "crossdock/endpoint.h"

namespace crossdock {

/// All but `rank`, the GPU, `max_sms`, `node` and `endpoint` must be equal on all ranks.
struct ExpertOptions {
  int rank = 0;
  std::int64_t num_experts = 0;
  std::int64_t hidden = 0;
  std::int64_t top_k = 0;
  std::int64_t max_tokens = 0;
  std::string dtype = "bfloat16";  ///< Or "float16", or "float32".
  Place place;
  std::int64_t align = 1;
  bool fp8 = false;
  bool expand = true;
  bool mask_failures = false;
  std::optional<std::int64_t> max_sms;
  std::optional<std::int64_t> pool_bytes;
  /// Ranks with different labels never map each other's memory.
  std::string node;
  EndpointOptions endpoint;
  /// What the caller has found wrong with its own arguments. Every rank then throws it.
  std::string objection;
};

/// Gives this rank's bytes to all ranks, and returns each rank's.
using AllGather = std::function<std::vector<std::string>(const std::string&)>;

/// One rank's part of a group. Every rank makes the same calls in the same order, on a GPU on one stream. Each call has
/// two halves, of which the first returns a lane for the second. Pointers are to dense memory on the group's device.
class CROSSDOCK_API ExpertGroup {
 public:
  struct Tokens {
    const void* x = nullptr;
    std::int64_t count = 0;
    const std::int64_t* experts = nullptr;
    const float* weights = nullptr;
    bool quantize = false;
    bool exact = true;
    /// These are filled. The handle has `handle_words()`, and serves the rows' combines.
    int* handle = nullptr;
    int* counts = nullptr;
    int* offsets = nullptr;
  };

  struct Rows {
    std::int64_t count = 0;
    /// If there is any, the rows must go there, and their scales at `scales_offset` in it.
    std::optional<Memory> pooled;
    std::int64_t scales_offset = 0;
  };

  struct Arrivals {
    void* rows = nullptr;
    void* scales = nullptr;
    std::int64_t* experts = nullptr;  ///< These two only without `expand`.
    float* weights = nullptr;
  };

  struct Results {
    const void* rows = nullptr;
    std::int64_t count = 0;
    std::int64_t width = 0;  ///< A row may have no more bytes than a token, or than `top_k` floats.
    std::string dtype;
    bool weighted = true;
    int* handle = nullptr;
    std::int64_t tokens = 0;  ///< As were dispatched.
  };

  struct Facts {
    std::vector<int> nodes;  ///< Of each rank.
    std::int64_t sms = 0;
    std::int64_t handle_words = 0;
    std::int64_t entries_at = 0;  ///< In a handle: for each rank, token and k, an expert, a row and a weight.
    std::int64_t buffer_bytes = 0;
    std::int64_t proxy_commands = 0;
    std::vector<int> masked;
  };

  /// If any rank's options are wrong or differ, all throw std::invalid_argument.
  ExpertGroup(ExpertOptions options, const AllGather& all_gather);
  ~ExpertGroup();

  /// With `fused`, the second half follows at once, and the first may wait for peers.
  int send_tokens(const Tokens& tokens, bool fused, void* stream);
  /// For an exact dispatch, it waits for the device, and throws if the group has failed.
  Rows await_tokens(int lane, void* stream);
  void place_tokens(int lane, const Arrivals& arrivals, void* stream);

  int send_results(const Results& results, bool fused, void* stream);
  void sum_results(int lane, void* output, void* stream);
  /// For a call whose second half will never come. It fails the group on every rank.
  void abandon(void* stream);

  /// Memory that peers can read in place, if there is room.
  std::optional<Memory> take_from_pool(std::uint64_t nbytes);
  /// Throws if a step has failed. It doesn't wait for the device.
  void check() const;
  Facts facts() const;
  Stats stats() const;
  /// A call is being captured in a graph, which must stay harmless after this group has closed.
  void note_capture();

  /// These need an idle device. `rejoin` meets the others anew, each of which rejoins or is constructed.
  void rejoin(const AllGather& all_gather);
  /// Gives back the peers' memory, so that they can close.
  void leave();
  /// Waits, for the timeout at most, until the peers have left too.
  void close();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace crossdock

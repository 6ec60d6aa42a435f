#pragma once

// Expert-parallel dispatch and combine. docs/experts.md says what they do.

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "crossdock/endpoint.h"

namespace crossdock {

/// Those from `num_experts` to `pool_bytes` must be equal on all ranks, but for the GPU and `max_sms`.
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
  /// How long to wait for a rank that still answers heartbeats, if that is longer than the endpoint's timeout. It
  /// doesn't apply with `mask_failures`.
  std::optional<Duration> late_timeout;
  /// What the caller has found wrong with its own arguments. Every rank then throws it.
  std::string objection;
};

/// Gives this rank's bytes to all ranks, and returns each rank's.
using AllGather = std::function<std::vector<std::string>(const std::string&)>;

/// One rank's part of a group. Every rank makes the same calls in the same order, on a GPU on one stream. Each call has
/// two halves, of which the first returns a lane for the second. Pointers are to dense memory on the group's device.
/// Every long wait heeds the thread's InterruptScope. A call that is interrupted fails the group.
class CROSSDOCK_API ExpertGroup {
 public:
  /// Of one dispatch and its combines, and equal on all ranks. The group's options are the most that it may have.
  struct Routing {
    std::int64_t num_experts = 0;
    std::int64_t top_k = 0;
    std::int64_t max_tokens = 0;
    bool expand = true;
    std::int64_t align = 1;
    bool slabs = false;  ///< Each expert has `ranks * max_tokens` rows, live or not.
  };

  /// To FP8: with float scales; with those raised to powers of two; and with those as one byte each.
  enum class Quantize : std::uint8_t { no, plain, rounded, packed };

  /// What a combine in a backward pass adds up. Ranks that differ in it fail the group.
  enum class Gradient : std::uint8_t { no, of_tokens, of_weights };

  struct Tokens {
    Routing routing;
    const void* x = nullptr;
    std::int64_t count = 0;
    std::int64_t width = 0;
    std::string dtype;  ///< As in the options, or "byte".
    Quantize quantize = Quantize::no;
    const void* scales = nullptr;  ///< Words that travel with rows that aren't quantized here.
    std::int64_t scale_words = 0;
    const std::int64_t* experts = nullptr;  ///< A token's entries for one expert share a row.
    /// Without `expand`: the ids that arrive beside the rows, if they may differ from those that choose the ranks.
    const std::int64_t* labels = nullptr;
    const float* weights = nullptr;  ///< All 1 if null.
    bool exact = true;
    bool may_overflow = false;         ///< If it is exact, too many tokens are no error: see `Rows`.
    std::optional<std::int64_t> rows;  ///< If it isn't, room for these instead of the worst case.
    unsigned sms = 0;                  ///< Fewer than the group's.
    /// On a GPU: a part of the pool that the caller has set aside, so that peers can store the rows in place.
    void* room = nullptr;
    std::int64_t room_bytes = 0;
    /// In a backward pass: the handle of the forward dispatch. Ranks that name different ones, or none, fail the group.
    const int* forward_handle = nullptr;
    /// These are filled. The handle serves the rows' combines.
    int* handle = nullptr;
    int* counts = nullptr;
    int* offsets = nullptr;
    /// These may be null. For each local expert and source: its first row in the expert's, times 2^32, plus its rows.
    std::int64_t* ranges = nullptr;
    std::int64_t* waits = nullptr;  ///< The nanoseconds spent waiting for each rank are added.
  };

  struct Rows {
    std::int64_t count = 0;
    /// If there is any, the rows must go there, and their scales at `scales_offset` in it. On a GPU it is the start of
    /// the call's `room`.
    std::optional<Memory> pooled;
    std::int64_t scales_offset = 0;
    /// These two only if it is exact.
    std::vector<int> counts;
    bool overflowed = false;  ///< Some rank had too many tokens, and sent none. All ranks learn it.
  };

  struct Arrivals {
    void* rows = nullptr;
    void* scales = nullptr;
    bool scales_by_column = false;    ///< Within each slab.
    std::int64_t* experts = nullptr;  ///< Only without `expand`: `top_k` for each row.
    float* weights = nullptr;         ///< Likewise; or with `expand`, null or the sum of each row's entries.
    bool keeps_weights = false;       ///< Those of other ranks' experts are not zeroed.
    int* tokens = nullptr;            ///< Null, or each row's index among its sender's tokens.
  };

  struct Results {
    Routing routing;
    const void* rows = nullptr;
    std::int64_t width = 0;  ///< A row may have no more bytes than a token, or than `top_k` floats.
    std::optional<std::int64_t> stride;
    std::string dtype;
    bool weighted = true;   ///< By the weights of the dispatch. Without any weights, each row counts once.
    bool captured = false;  ///< A graph outlives the pool, so its rows are never read in place.
    /// Each expert's row goes back by itself, and is added in top-k order. The group needs room for `top_k` times the
    /// tokens. Then these two may say which of the caller's entries are -1 now, and give their weights.
    bool apart = false;
    const std::int64_t* experts = nullptr;
    const float* weights = nullptr;
    bool by_slot = false;                 ///< Shares are added in the order of their last entries, not of their ranks.
    std::array<const void*, 2> biases{};  ///< Shaped as the output, and added first.
    Gradient gradient = Gradient::no;
    int* handle = nullptr;
    std::int64_t tokens = 0;  ///< As were dispatched.
    unsigned sms = 0;
    std::int64_t* waits = nullptr;
  };

  struct HandleSize {
    std::int64_t words = 0;
    std::int64_t entries_at = 0;  ///< For each rank, token and k: an expert, a row and a weight.
  };

  struct Facts {
    std::vector<int> nodes;  ///< Of each rank.
    std::int64_t sms = 0;
    std::int64_t buffer_bytes = 0;
    std::int64_t proxy_commands = 0;
    std::int64_t pool_bytes = 0;
    std::int64_t segment_bytes = 0;  ///< On a GPU, the caller cuts the pool into these.
    bool in_flight = false;          ///< Some call is between its halves.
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

  /// A mask can be lifted only until a call has gone on without that rank; then it takes `rejoin`.
  void set_mask(int rank, bool masked, void* stream);
  void read_masks(int* masks, void* stream);

  HandleSize handle_size(const Routing& routing) const;
  /// Memory that peers can read in place, if there is room. On a GPU the caller takes it all, and shares it out.
  std::optional<Memory> take_from_pool(std::uint64_t nbytes);
  /// Throws if a step has failed. It doesn't wait for the device.
  void check() const;
  Facts facts() const;
  Stats stats() const;
  /// A call is being captured in a graph, which must stay harmless after this group has closed.
  void note_capture();

  /// Ends this rank's waits, on the device too, and with them the group. `close` then hardly waits.
  void interrupt();
  /// These three never wait. The endpoint's timeout.
  Duration timeout() const;
  /// Whether this is a signal handler within one of the group's waits. There, `leave` and `close` only end that wait,
  /// and must be called again after it.
  bool is_nested() const;
  /// Whether a close needs the waiting call to end. The `all_gather` of a `rejoin` should then throw.
  bool ends_calls() const;

  /// These need an idle device. `rejoin` meets the others anew, each of which rejoins or is constructed. It takes the
  /// sizes and `late_timeout` from the options. Captured calls stay valid if no size has shrunk.
  void rejoin(const ExpertOptions& options, const AllGather& all_gather);
  /// Gives back the peers' memory, so that they can close.
  void leave();
  /// Waits until the peers have left too: for the timeout at most, and only briefly beside a rank that is known to be
  /// stuck. Returns false if one still maps this rank's memory. That is then kept, until a later `close` succeeds.
  bool close();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace crossdock

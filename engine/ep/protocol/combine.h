#pragma once

// The stages of a combine.
//
// A combine runs `rank_sum`, `await_rank_sums`, `node_sum` and `final_sum`. If it is single-phase, the last block of
// `rank_sum` does the work of `await_rank_sums`.

#include "engine/ep/protocol/combine_jobs.h"

namespace crossdock::ep {

template <ThreadGroup Threads>
class Combine {
 public:
  CROSSDOCK_DEVICE Combine(Threads& threads, const CombineCall& call, CombineStage stage)
      : threads_(threads), step_(call, stage == CombineStage::rank_sum), call_(call), shape_(call.shape) {}

  /// Stages this rank's sum for each token, unless peers will read its expert outputs in place, and raises the flags.
  CROSSDOCK_DEVICE void rank_sum() {
    if (!call_.in_place && !threads_.any(step_.failed())) threads_.sum_rows(RankSumJob<Threads>{{{step_}}});
    if (!threads_.is_last_block()) return;
    const bool failed = threads_.any(step_.failed());
    threads_.for_each(call_.in_place ? shape_.ranks : 1, [&](int source) {
      if (source == 0) step_.begin();
      if (failed) return;
      const TokenMessage own = step_.buffer_of(shape_.rank);
      if (source == 0) own.header() = step_.header(0);
      if (call_.in_place) own.counts()[source] = step_.handle.first_row(0, source);
    });
    if (shape_.alone_on_node) {
      send_node_sums();
    } else {
      threads_.for_each(shape_.ranks, [&](int rank) {
        Flags* flags = step_.state.peers[rank].flags;
        if (!flags || step_.failed() || step_.is_masked(rank)) return;
        // Raise the counts' flag too. A peer that is wrongly in an in-place dispatch is waiting for that flag, and can
        // then see that the calls differ.
        u64* counts_ready = shape_.nodes == 1 ? &flags->counts_ready[step_.buffer][shape_.rank] : nullptr;
        Threads::store(&flags->ready[step_.buffer][shape_.rank], step_.number + 1, counts_ready);
      });
    }
    if (call_.single_phase) await_rank_sums();
  }

  /// Waits for the ranks of this node, and notes whose outputs can be read in place. One block runs this stage.
  CROSSDOCK_DEVICE void await_rank_sums() {
    if (shape_.alone_on_node) return await_node_sums();
    RankState& state = step_.state;
    bool found_in_place = false;
    const auto flag_of = [&](int rank) {
      return step_.is_on_this_node(rank) ? &step_.self().flags->ready[0][rank] : nullptr;
    };
    threads_.for_each(shape_.ranks, [&](int rank) {
      if (step_.failed() || !step_.is_on_this_node(rank)) return;
      const TokenMessage theirs = step_.buffer_of(rank);
      step_.await_message(rank, flag_of, theirs);
      state.peer_rows[rank] = nullptr;
      if (step_.is_masked(rank) || theirs.header().in_place == 0) return;
      state.peer_rows[rank] = state.peers[rank].arena + theirs.header().pool_offset +
                              std::int64_t{theirs.counts()[shape_.rank]} * call_.row_bytes;
      found_in_place = true;
    });
    const bool reads_in_place = threads_.any(found_in_place);
    threads_.for_each(1, [&](int) { state.reads_in_place = reads_in_place; });
  }

  /// Adds up this node's sums, has the proxy send them, and waits for those of the other nodes. The stage runs only if
  /// there are several nodes, and several ranks on this one.
  CROSSDOCK_DEVICE void node_sum() {
    if (!threads_.any(step_.failed())) threads_.sum_rows(NodeSumJob<Threads>{{{step_}}});
    if (!threads_.is_last_block()) return;
    send_node_sums();
    await_node_sums();
  }

  /// Adds up this rank's own tokens into the output.
  CROSSDOCK_DEVICE void final_sum() {
    // A peer that masks this rank, or that fails, may overwrite rows while this rank is reading them.
    const bool checks_again = shape_.mask_failures || step_.state.reads_in_place != 0;
    if (threads_.any(step_.failed())) return fill_with_nan();
    threads_.sum_rows(FinalSumJob<Threads>{{{{step_}}}});
    threads_.for_each_in_grid(1, [&](int) { step_.end(); });
    if (!checks_again || !threads_.is_last_block()) return;
    threads_.for_each(1, [&](int) { step_.check_peer_failure(); });
    if (threads_.any(step_.failed())) {
      threads_.detach_from_grid();
      return fill_with_nan();
    }
    // The caller may overwrite its expert outputs as soon as this call ends, so a rank whose outputs are read in place
    // waits until every peer is done reading.
    if (shape_.mask_failures) return;
    threads_.for_each(shape_.ranks, [&](int rank) {
      if (step_.state.peer_rows[rank])
        Threads::store(&step_.state.peers[rank].flags->done_reading[shape_.rank], step_.number + 1);
    });
    const auto flag_of = [&](int rank) { return &step_.self().flags->done_reading[rank]; };
    if (call_.in_place) threads_.for_each(shape_.ranks, [&](int rank) { step_.await(rank, flag_of); });
  }

 private:
  CROSSDOCK_DEVICE void send_node_sums() {
    if (threads_.any(step_.failed())) return;
    threads_.for_each(shape_.ranks, [&](int source) {
      char* sums = step_.state.peers[source].outgoing_sums[step_.buffer];
      if (sums) TokenMessage(sums, shape_).header() = step_.header(step_.handle.tokens(source));
    });
    threads_.for_each(1, [&](int) { step_.command_proxy(); });
  }

  CROSSDOCK_DEVICE void await_node_sums() {
    const auto flag_of = [&](int rank) { return step_.state.peers[rank].incoming_sums_flag; };
    threads_.for_each(shape_.ranks, [&](int rank) {
      const PeerView& peer = step_.state.peers[rank];
      if (!step_.failed() && peer.incoming_sums_flag)
        step_.await_message(rank, flag_of, {peer.incoming_sums[step_.buffer], shape_});
    });
  }

  /// Marks the output of a failed call. Bytes of all ones are NaN in every format.
  CROSSDOCK_DEVICE void fill_with_nan() {
    threads_.for_each_by_warp(call_.tokens, [&](int token) {
      threads_.fill(call_.output + std::int64_t{token} * call_.row_bytes, call_.row_bytes, 0xff);
    });
  }

  Threads& threads_;
  const Step<Threads, CombineCall> step_;
  const CombineCall& call_;
  const Shape& shape_;
};

}  // namespace crossdock::ep

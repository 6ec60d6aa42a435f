#pragma once

// The stages of a dispatch, and the layout of its rows.

#include "engine/ep/jobs.h"

namespace crossdock::ep {

template <class Crew>
class Dispatch {
 public:
  CROSSDOCK_STEP Dispatch(Crew& crew, const Call& call, Stage stage)
      : crew_(crew),
        step_(call, stage == (call.direct ? Stage::count : Stage::send)),
        call_(call),
        shape_(call.shape) {}

  /// One block, for a direct call: the ranks exchange counts, from which each knows the row of each of its tokens.
  CROSSDOCK_STEP void count() {
    if (!crew_.any(step_.failed())) write_parcels();
    crew_.each(1, [&](int) { step_.begin(); });
    raise_flags(true, false);
    await_all(true);
    if (!crew_.any(step_.failed())) find_their_rows();
    lay_out();
  }

  CROSSDOCK_STEP void send() {
    if (!crew_.any(step_.failed())) {
      const bool counts = !call_.direct && crew_.is_first_block();
      if (counts) write_parcels();
      crew_.spread(Send<Crew>{{{step_}}}, !call_.direct);
    }
    if (!crew_.is_last_block()) return;
    if (!call_.direct) crew_.each(1, [&](int) { step_.begin(); });
    raise_flags(!call_.direct, true);
    if (call_.direct) {
      await_all(false);
    } else if (call_.fused) {
      meet();
    }
  }

  /// One block.
  CROSSDOCK_STEP void meet() {
    await_all(false);
    lay_out();
  }

  CROSSDOCK_STEP void gather() {
    if (crew_.any(step_.failed())) return spoil();
    const Gather<Crew> job{{step_}};
    crew_.spread(job, false);
    const int entries = shape_.max_tokens * shape_.top_k;
    crew_.each_everywhere(shape_.ranks * entries, [&](int index) {
      if (index == 0) step_.end();
      const int token = index % entries / shape_.top_k;
      if (token < step_.handle.tokens(index / entries)) job.record(index / entries, token, index % shape_.top_k);
    });
    if (shape_.align > 1) zero_padding();
    if (!shape_.expand) route_nowhere(call_.offsets[shape_.ranks]);
    if (!shape_.masks || !crew_.is_last_block()) return;
    crew_.each(1, [&](int) { step_.heed_alarm(); });
    crew_.go_on_alone();
    if (crew_.any(step_.failed())) spoil();
  }

 private:
  using Cause = Failure::Cause;

  CROSSDOCK_STEP void write_parcels() {
    const Parcel near = step_.parcel_of(shape_.rank);
    const Parcel far(step_.state.far_parcels[step_.slot], shape_);
    crew_.count_entries(step_, near);
    crew_.each(1, [&](int) { near.header() = step_.header(call_.tokens); });
    if (shape_.nodes == 1 || far.rows() == near.rows()) return;
    crew_.each(shape_.expert_counts_at() + shape_.experts,
               [&](int index) { far.counts()[index] = near.counts()[index]; });
    crew_.each(call_.tokens * shape_.top_k, [&](int index) { far.entries()[index] = near.entries()[index]; });
    crew_.each(1, [&](int) { far.header() = near.header(); });
  }

  CROSSDOCK_STEP void raise_flags(bool counted, bool sent) {
    crew_.each(shape_.ranks, [&](int rank) {
      if (step_.failed()) return;
      if (shape_.nodes > 1 && rank == shape_.rank) step_.command_proxy();
      Flags* flags = step_.state.contacts[rank].flags;
      if (!flags || step_.is_masked(rank)) return;
      Word* counts_flag = counted ? &flags->counted[step_.slot][shape_.rank] : nullptr;
      sent ? Crew::store(&flags->sent[step_.slot][shape_.rank], step_.number + 1, counts_flag)
           : Crew::store(counts_flag, step_.number + 1);
    });
  }

  CROSSDOCK_STEP void await_all(bool only_counts) {
    const auto flag_of = [&](int source) {
      return only_counts ? &step_.self().flags->counted[0][source] : step_.state.contacts[source].parcel_flag;
    };
    crew_.each(shape_.ranks, [&](int source) {
      if (!step_.failed()) step_.await_parcel(source, flag_of, step_.parcel_of(source));
    });
  }

  /// A count from the wire may be anything, and must not make a sum overflow.
  CROSSDOCK_STEP int count_of(int source, int index) const {
    if (step_.is_masked(source)) return 0;
    const int count = step_.parcel_of(source).counts()[index];
    return count >= 0 && count <= shape_.max_tokens * shape_.top_k ? count : 0;
  }

  CROSSDOCK_STEP void find_their_rows() {
    State& state = step_.state;
    int* starts = crew_.scratch();
    crew_.each(shape_.bins(), [&](int bin) {
      int total = 0;
      for (int source = 0; source < shape_.ranks; ++source) {
        if (source == shape_.rank) state.first_rows[bin] = total;
        total += count_of(source, bin);
      }
      starts[bin] = static_cast<int>(round_up(total, shape_.align));
    });
    crew_.scan(starts, shape_.bins());
    const int bins = shape_.local_bins();
    crew_.each(shape_.bins(), [&](int bin) { state.first_rows[bin] += starts[bin] - starts[bin - bin % bins]; });
    crew_.each(shape_.ranks, [&](int rank) {
      const Header& theirs = step_.parcel_of(rank).header();
      const std::int64_t rows = starts[(rank + 1) * bins] - starts[rank * bins];
      const std::int64_t scales = scales_offset(rows, call_.row_bytes);
      const bool takes = theirs.direct != 0 && scales + rows * call_.scale_bytes <= theirs.room;
      state.their_rows[rank] = takes ? state.contacts[rank].arena + theirs.offset : nullptr;
      state.their_scales[rank] = takes ? state.their_rows[rank] + scales : nullptr;
    });
  }

  /// Places each source's rows in each of this rank's bins.
  CROSSDOCK_STEP void lay_out() {
    const int ranks = shape_.ranks;
    const int bins = shape_.local_bins();
    const bool failed = crew_.any(step_.failed());
    int* counts = crew_.scratch();
    int* starts = counts + bins * ranks;
    crew_.each(bins * ranks, [&](int index) {
      const int source = index % ranks;
      counts[index] = failed ? 0 : count_of(source, shape_.rank * bins + index / ranks);
      if (index >= ranks) return;
      const bool absent = failed || step_.is_masked(source);
      if (call_.exact && !absent && step_.parcel_of(source).header().overflows != 0)
        step_.state.desk->overflows[call_.lane] = 1;
      const int tokens = absent ? 0 : step_.parcel_of(source).header().tokens;
      step_.handle.tokens(source) = tokens >= 0 && tokens <= shape_.max_tokens ? tokens : 0;
      step_.handle.stored(source) = !absent && call_.direct && step_.state.their_rows[shape_.rank] &&
                                    step_.parcel_of(source).header().direct != 0;
    });
    crew_.each(bins, [&](int bin) {
      int total = 0;
      for (int source = 0; source < ranks; ++source) {
        const int count = counts[bin * ranks + source];
        counts[bin * ranks + source] = total;
        if (call_.ranges) call_.ranges[bin * ranks + source] = std::int64_t{total} << 32 | count;
        total += count;
      }
      starts[bin] = shape_.slab != 0 ? shape_.slab : static_cast<int>(round_up(total, shape_.align));
      if (total > starts[bin]) step_.fail(Cause::too_many_rows, shape_.rank);
      if (shape_.expand) report(bin, total);
    });
    crew_.scan(starts, bins);
    const int rows = starts[bins];
    crew_.each(bins * ranks, [&](int index) {
      const int bin = index / ranks;
      step_.handle.first_row(bin, index % ranks) = starts[bin] + counts[index];
      if (!shape_.expand || index % ranks == 0)
        call_.offsets[shape_.expand ? bin : index] = starts[bin] + counts[index];
      if (index > 0) return;
      call_.offsets[shape_.expand ? bins : ranks] = rows;
      step_.handle.step() = static_cast<int>(step_.number & 0x7fffffff);
      if (rows > call_.rows) step_.fail(Cause::too_many_rows, shape_.rank);
      if (call_.exact && !failed) step_.state.desk->rows[call_.lane] = static_cast<Word>(rows);
    });
    if (shape_.expand) return;
    crew_.each(shape_.local_experts, [&](int expert) {
      int total = 0;
      for (int source = 0; source < ranks && !failed; ++source) {
        total += count_of(source, shape_.expert_counts_at() + shape_.rank * shape_.local_experts + expert);
      }
      report(expert, total);
    });
  }

  CROSSDOCK_STEP void report(int expert, int count) {
    call_.counts[expert] = count;
    if (call_.exact) step_.state.desk->counts[call_.lane][expert] = count;
  }

  CROSSDOCK_STEP void fill_rows(std::int64_t first, std::int64_t count, int value) {
    crew_.fill(call_.output + first * call_.row_bytes, count * call_.row_bytes, value);
    if (call_.scale_bytes > 0) crew_.fill(call_.scales + first * call_.scale_bytes, count * call_.scale_bytes, value);
  }

  CROSSDOCK_STEP void zero_padding() {
    crew_.share_out(shape_.local_bins(), [&](int bin) {
      const int end = call_.offsets[bin] + call_.counts[bin];
      fill_rows(end, call_.offsets[bin + 1] - end, 0);
    });
  }

  /// So that a row which isn't live is safe to index with.
  CROSSDOCK_STEP void route_nowhere(int first_row) {
    crew_.each_everywhere((call_.rows - first_row) * shape_.top_k, [&](int index) {
      call_.row_experts[first_row * shape_.top_k + index] = -1;
      call_.row_weights[first_row * shape_.top_k + index] = 0;
    });
  }

  /// Bytes of all ones are NaN in every format.
  CROSSDOCK_STEP void spoil() {
    crew_.share_out(call_.rows, [&](int row) { fill_rows(row, 1, 0xff); });
    if (!shape_.expand) route_nowhere(0);
    crew_.each(shape_.local_experts, [&](int expert) { call_.counts[expert] = 0; });
    crew_.each((shape_.expand ? shape_.local_experts : shape_.ranks) + 1, [&](int index) { call_.offsets[index] = 0; });
  }

  Crew& crew_;
  const Step<Crew> step_;
  const Call& call_;
  const Shape& shape_;
};

}  // namespace crossdock::ep

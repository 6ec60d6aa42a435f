#pragma once

// The stages of a combine.

#include "engine/ep/jobs.h"

namespace crossdock::ep {

template <class Crew>
class Combine {
 public:
  CROSSDOCK_STEP Combine(Crew& crew, const Call& call, Stage stage)
      : crew_(crew), step_(call, stage == Stage::share), call_(call), shape_(call.shape) {}

  CROSSDOCK_STEP void share() {
    if (!call_.direct && !crew_.any(step_.failed())) crew_.sum(Share<Crew>{{step_}});
    if (!crew_.is_last_block()) return;
    const bool failed = crew_.any(step_.failed());
    crew_.each(call_.direct ? shape_.ranks : 1, [&](int source) {
      if (source == 0) step_.begin();
      if (failed) return;
      const Parcel own = step_.slot_of(shape_.rank);
      if (source == 0) own.header() = step_.header(0);
      if (call_.direct) own.counts()[source] = step_.handle.first_row(0, source);
    });
    if (shape_.alone) {
      send_answers();
    } else {
      crew_.each(shape_.ranks, [&](int rank) {
        Flags* flags = step_.state.contacts[rank].flags;
        if (!flags || step_.failed() || step_.is_masked(rank)) return;
        // A rank that is wrongly in a direct dispatch waits for this one, and then sees that the calls differ.
        Word* counted = shape_.nodes == 1 ? &flags->counted[step_.slot][shape_.rank] : nullptr;
        Crew::store(&flags->sent[step_.slot][shape_.rank], step_.number + 1, counted);
      });
    }
    if (call_.fused) await_shares();
  }

  /// One block.
  CROSSDOCK_STEP void await_shares() {
    if (shape_.alone) return await_replies();
    State& state = step_.state;
    bool lends = false;
    const auto flag_of = [&](int rank) { return step_.is_near(rank) ? &step_.self().flags->sent[0][rank] : nullptr; };
    crew_.each(shape_.ranks, [&](int rank) {
      if (step_.failed() || !step_.is_near(rank)) return;
      const Parcel theirs = step_.slot_of(rank);
      step_.await_parcel(rank, flag_of, theirs);
      state.their_rows[rank] = nullptr;
      if (step_.is_masked(rank) || theirs.header().direct == 0) return;
      state.their_rows[rank] = state.contacts[rank].arena + theirs.header().offset +
                               std::int64_t{theirs.counts()[shape_.rank]} * call_.row_bytes;
      lends = true;
    });
    const bool any_lender = crew_.any(lends);
    crew_.each(1, [&](int) { state.any_lender = any_lender; });
  }

  /// Only where there are several nodes, and several ranks on this one.
  CROSSDOCK_STEP void forward() {
    if (!crew_.any(step_.failed())) crew_.sum(Forward<Crew>{{step_}});
    if (!crew_.is_last_block()) return;
    send_answers();
    await_replies();
  }

  CROSSDOCK_STEP void finish() {
    const bool checks_again = shape_.masks || step_.state.any_lender != 0;
    if (crew_.any(step_.failed())) return spoil();
    crew_.sum(Finish<Crew>{{{step_}}});
    crew_.each_everywhere(1, [&](int) { step_.end(); });
    if (!checks_again || !crew_.is_last_block()) return;
    crew_.each(1, [&](int) { step_.heed_alarm(); });
    if (crew_.any(step_.failed())) {
      crew_.go_on_alone();
      return spoil();
    }
    // The caller may overwrite results that were lent as soon as this call is over.
    if (shape_.masks) return;
    crew_.each(shape_.ranks, [&](int rank) {
      if (step_.state.their_rows[rank])
        Crew::store(&step_.state.contacts[rank].flags->pulled[shape_.rank], step_.number + 1);
    });
    const auto flag_of = [&](int rank) { return &step_.self().flags->pulled[rank]; };
    if (call_.direct) crew_.each(shape_.ranks, [&](int rank) { step_.await(rank, flag_of); });
  }

 private:
  CROSSDOCK_STEP void send_answers() {
    if (crew_.any(step_.failed())) return;
    crew_.each(shape_.ranks, [&](int source) {
      char* answer = step_.state.contacts[source].answers[step_.slot];
      if (answer) Parcel(answer, shape_).header() = step_.header(step_.handle.tokens(source));
    });
    crew_.each(1, [&](int) { step_.command_proxy(); });
  }

  CROSSDOCK_STEP void await_replies() {
    const auto flag_of = [&](int rank) { return step_.state.contacts[rank].reply_flag; };
    crew_.each(shape_.ranks, [&](int rank) {
      const Contact& contact = step_.state.contacts[rank];
      if (!step_.failed() && contact.reply_flag)
        step_.await_parcel(rank, flag_of, {contact.replies[step_.slot], shape_});
    });
  }

  CROSSDOCK_STEP void spoil() {
    crew_.share_out(call_.tokens, [&](int token) {
      crew_.fill(call_.output + std::int64_t{token} * call_.row_bytes, call_.row_bytes, 0xff);
    });
  }

  Crew& crew_;
  const Step<Crew> step_;
  const Call& call_;
  const Shape& shape_;
};

}  // namespace crossdock::ep

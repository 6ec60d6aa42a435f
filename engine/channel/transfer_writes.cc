#include "engine/channel/transfer_writes.h"

#include <algorithm>

namespace crossdock {

Transfer start_transfer(const SpanWrite& write) {
  const TargetSpans& target = *write.target;
  const auto transfer = std::make_shared<PeerTransfer>(remote_of(target.memory)->peer, *target.send,
                                                       PeerTransfer::Kind::write, write.from.nbytes());
  transfer->request = {write.from.layout(), write.to.layout(), write.from.sources(), write.to.sources()};
  // A kernel at either end may be waiting for this write, and leave no room on the GPU for the codec's kernels.
  transfer->may_compress = false;
  if (write.write.add != 0) {
    transfer->request.atomic = {remote_of(target.counters),
                                offset_of(target.counters) + write.write.counter * sizeof(std::uint64_t),
                                {.operand = write.write.add}};
  }
  target.send->start(transfer);
  return Transfer(transfer, true);
}

SpanWrite::SpanWrite(const Channel::Write& its_write, const Span* source, std::shared_ptr<const TargetSpans> its_target)
    : write(its_write), target(std::move(its_target)) {
  const std::span<const Channel::Block> blocks = std::exchange(write.blocks, {});
  if (blocks.empty()) {
    drop_bytes();
    return;
  }
  std::vector<std::int64_t> source_offsets;
  std::vector<std::int64_t> target_offsets;
  std::vector<std::int64_t> lengths;
  for (const Channel::Block& block : blocks) {
    source_offsets.push_back(static_cast<std::int64_t>(block.source_offset));
    target_offsets.push_back(static_cast<std::int64_t>(block.target_offset));
    lengths.push_back(static_cast<std::int64_t>(block.nbytes));
  }
  from = source->segments(source_offsets, lengths);
  to = target->memory.segments(target_offsets, lengths);
}

void SpanWrite::drop_bytes() {
  write.source = {};
  from = {};
  to = target->memory.slice(0, 0);
}

void TransferWrites::start(const SpanWrite& write) {
  try {
    inflight_.push_back({write.write, start_transfer(write)});
  } catch (const std::invalid_argument& closed) {
    const Error error(Fault::cancelled, closed.what());
    return on_ended_(write.write, &error);
  }
  inflight_.back().transfer.watch(wakeup_);
}

void TransferWrites::progress() {
  if (!wakeup_->take_ended()) return;
  inflight_.remove_if([this](const Inflight& inflight) {
    if (!inflight.transfer.done()) return false;
    on_ended_(inflight.write, inflight.transfer.error());
    return true;
  });
}

bool TransferWrites::any_of(const WriteFilter& chosen) const {
  return std::ranges::any_of(inflight_, std::cref(chosen), &Inflight::write);
}

void TransferWrites::request_cancel(const WriteFilter& chosen) const {
  for (const Inflight& inflight : inflight_) {
    if (chosen(inflight.write)) inflight.transfer.request_cancel();
  }
}

}  // namespace crossdock

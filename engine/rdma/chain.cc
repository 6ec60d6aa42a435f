#include "engine/rdma/chain.h"

#include "engine/os/cursor.h"

namespace crossdock {

void Chain::build(const Striper::Slice& slice, const Sge* bounce) {
  requests_.clear();
  sges_.clear();
  const Striper::Job& job = *slice.job;
  const SubTransfer& sub_transfer = *job.sub_transfer;
  const Target& target = *sub_transfer.targets[sub_transfer.remote.find(slice.end - 1)->tag];
  const bool is_read = sub_transfer.action == Action::read;
  const bool may_inline = !is_read && !sub_transfer.place.on_gpu();
  const Layout bounced = bounce ? Layout(Pattern::run(bounce->address, bounce->length)) : Layout();

  Cursor local_cursor(bounce ? bounced : slice.scope->local());
  for (Cursor remote_cursor(slice.scope->remote()); !remote_cursor.ended();) {
    const RemoteKeys& their_keys = keys_of(target, remote_cursor.tag());
    const Sge local{local_cursor.address()};
    const std::uint64_t remote = remote_cursor.address();
    const Keys::Found theirs = their_keys.find(remote, pair_.theirs);
    const Keys::Found ours = bounce ? Keys::Found{bounce->key, bounce->length}
                                    : job.keys[local_cursor.tag()]->find(local.address, pair_.ours);
    const auto length =
        static_cast<std::uint32_t>(std::min({local_cursor.left(), remote_cursor.left(), ours.left, theirs.left}));

    const bool adjacent = !requests_.empty() && remote == end_ && theirs.key == requests_.back().key;
    if (adjacent && sges_.back().address + sges_.back().length == local.address && sges_.back().key == ours.key) {
      sges_.back().length += length;
    } else {
      if (!adjacent || requests_.back().sge_count == limits_.sges)
        requests_.push_back({remote, theirs.key, 0, is_read});
      sges_.push_back({local.address, length, ours.key});
      ++requests_.back().sge_count;
    }
    end_ = remote + length;
    requests_.back().is_inline = may_inline && end_ - requests_.back().address <= limits_.inline_bytes;
    local_cursor.advance(length);
    remote_cursor.advance(length);
  }
}

void Chain::add_flush(const Sge& scratch) {
  requests_.push_back({.address = end_ - 1, .key = requests_.back().key, .sge_count = 1, .is_read = true});
  sges_.push_back({scratch.address, 1, scratch.key});
}

}  // namespace crossdock

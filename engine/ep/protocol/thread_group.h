#pragma once

// What the protocol needs from the threads that run it.

#include <concepts>

#include "engine/ep/protocol/calls.h"

namespace crossdock::ep {

template <class Threads, class CallType>
struct Step;
template <class Threads>
struct SendJob;
template <class Threads>
struct FinalSumJob;

inline constexpr int kScratchWords = 2 * kMaxExperts + 2 + kMaxRanks;

/// The blocks of the grid that share a job. If the grid has only one block, it takes every job.
enum class Blocks : std::uint8_t { all, all_but_first, lower_half, upper_half };

/// The threads that run an iteration together: one block of a kernel's grid (cuda/block.h), or a single host thread,
/// which counts as a grid of one block (host/stages.cc).
template <class Threads>
concept ThreadGroup =
    requires(Threads& threads, void (&function)(int), int count, int* numbers, bool condition, char* bytes, u64* word,
             u64 value, const TokenMessage& message, const Step<Threads, DispatchCall>& step,
             const SendJob<Threads>& copy_job, const FinalSumJob<Threads>& sum_job, Blocks blocks) {
      // Whether one thread waits for all ranks one after another, instead of one thread for each rank.
      { Threads::kWaitsSequentially } -> std::convertible_to<bool>;

      // Any single thread may call these.
      Threads::store(word, value);              // A releasing store, which wakes those who wait for it.
      Threads::store(word, value, word);        // The same, and to a second word if that isn't null.
      Threads::store_after_fence(word, value);  // The same as the first, if device::release_fence came before it.
      { Threads::set_if_zero(word, value) } -> std::same_as<bool>;
      Threads::fence();
      { Threads::spin(word, value, value) } -> std::same_as<bool>;  // As device::wait.
      Threads::pause(word, value);                                  // Backs off while the word has that value.
      Threads::wake_proxy();
      Threads::let_next_iteration_start();          // Nothing that this block has yet to do waits for a peer.
      { threads.scratch() } -> std::same_as<int*>;  // Space that the block shares, for kScratchWords numbers.
      { threads.is_first_block() } -> std::same_as<bool>;

      // All threads of the block call these together, and each call is a barrier.
      threads.for_each(count, function);  // Calls function(0) to function(count - 1).
      { threads.any(condition) } -> std::same_as<bool>;
      threads.exclusive_scan(numbers, count);  // In place. The total goes in numbers[count].
      threads.count_entries(step, message);    // Fills in the message's entries and counts from the call's expert ids.
      { threads.is_last_block() } -> std::same_as<bool>;  // True in the block that is the last to get here.

      // All threads of the block call these too, but neither is a barrier.
      threads.start_each(count, function);  // As `for_each`, and each index goes to the same thread as there.
      threads.start_one(function);  // Calls function(0) on a thread that the others leave idle, if there is one.

      // All blocks of the grid call these, and share the work. None of the calls is a barrier.
      threads.for_each_in_grid(count, function);  // One thread takes each index.
      threads.for_each_by_warp(count, function);  // One warp takes each index, and may call `fill`.
      threads.fill(bytes, count, 0);
      threads.copy_bytes(bytes, bytes, count, blocks);  // The addresses and the length are multiples of 16.
      threads.copy_rows(copy_job, blocks);              // See jobs.h.
      threads.sum_rows(sum_job, blocks);

      // Afterwards, this block does all the work of `for_each_in_grid` and `for_each_by_warp` itself.
      threads.detach_from_grid();
    };

}  // namespace crossdock::ep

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

/// The threads that run a stage together: one block of a kernel's grid (cuda/stages.cu), or a single host thread, which
/// counts as a grid of one block (host/stages.cc).
template <class Threads>
concept ThreadGroup =
    requires(Threads& threads, void (&function)(int), int count, int* numbers, bool condition, char* bytes, u64* word,
             u64 value, ProxyMailbox& mailbox, const TokenMessage& message, const Step<Threads, DispatchCall>& step,
             const SendJob<Threads>& copy_job, const FinalSumJob<Threads>& sum_job) {
      // Whether one thread waits for all ranks one after another, instead of one thread for each rank.
      { Threads::kWaitsSequentially } -> std::convertible_to<bool>;

      // Any single thread may call these.
      { Threads::load(word) } -> std::same_as<u64>;        // An acquiring load, which sees what peers have stored.
      { Threads::load_plain(word) } -> std::same_as<u64>;  // A load that orders nothing.
      Threads::store(word, value);                         // A releasing store, which wakes those who wait for it.
      Threads::store(word, value, word);                   // The same, and to a second word if that isn't null.
      { Threads::set_if_zero(word, value) } -> std::same_as<bool>;
      Threads::fence();
      { Threads::now() } -> std::same_as<u64>;  // In nanoseconds.
      Threads::pause(word, value);              // Backs off while the word has that value; very briefly if it is null.
      Threads::wake_proxy(mailbox);
      { threads.scratch() } -> std::same_as<int*>;  // Space that the block shares, for 2 * kMaxExperts + 1 numbers.
      { threads.is_first_block() } -> std::same_as<bool>;

      // All threads of the block call these together, and each call is a barrier.
      threads.for_each(count, function);  // Calls function(0) to function(count - 1).
      { threads.any(condition) } -> std::same_as<bool>;
      threads.exclusive_scan(numbers, count);  // In place. The total goes in numbers[count].
      threads.count_entries(step, message);    // Fills in the message's entries and counts from the call's expert ids.
      { threads.is_last_block() } -> std::same_as<bool>;  // True in the block that is the last to get here.

      // All blocks of the grid call these, and share the work. None of the calls is a barrier.
      threads.for_each_in_grid(count, function);  // One thread takes each index.
      threads.for_each_by_warp(count, function);  // One warp takes each index, and may call `fill`.
      threads.fill(bytes, count, 0);
      threads.copy_rows(copy_job, condition);  // See jobs.h. If the condition holds, the first block is left free.
      threads.sum_rows(sum_job);

      // Afterwards, this block does all the work of `for_each_in_grid` and `for_each_by_warp` itself.
      threads.detach_from_grid();
    };

}  // namespace crossdock::ep

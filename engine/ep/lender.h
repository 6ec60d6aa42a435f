#pragma once

// Lets the ranks of a node read the caller's own GPU tensors, so that a combine need not copy its input first.

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "engine/device/gpu.h"
#include "engine/ep/membership.h"

namespace crossdock::ep {

/// torch reuses a few large allocations. The first combine from one of them is staged as usual, while this class's
/// thread lends the allocation: it sends each peer a ticket, and the peer's thread maps it and answers. Once all have
/// answered, combines from anywhere in the allocation are read in place. No call ever waits for any of that.
///
/// A loan ends once any of its memory has been freed, and every combine that was given it has seen its readers finish.
/// One that has failed never does, so its loan lasts until the ranks leave.
class Lender {
 public:
  struct Lent {
    int loan;
    std::int64_t offset;
    u64 use;
  };

  Lender(Endpoint& endpoint, const Membership& membership);
  ~Lender() { stop(); }

  /// Says where the peers find those bytes, if all have mapped them. Otherwise it may start to lend them.
  std::optional<Lent> find(const char* bytes, std::int64_t nbytes);
  /// Ends the thread, and unmaps the peers' loans. Returns the tickets that must still be revoked. The device must be
  /// idle.
  std::vector<std::string> stop();

 private:
  enum class Kind : std::uint8_t { lend, mapped, end };

  struct OwnLoan {
    GpuRange range;
    u64 id = 0;  ///< It is random, so that no message about an earlier loan is taken for this one's.
    bool is_offered = false;
    std::string ticket;
    int mapped_by = 0;
    u64 last_use = 0;
  };
  struct Borrowed {
    u64 id;
    Loan loan;
  };

  void run();
  /// Offers the loans that `find` has asked for, and ends those whose memory has been freed.
  void update_loans();
  void receive(const Notification& notification);
  void borrow(int rank, int loan, u64 id, std::string_view ticket);
  void send(int rank, Kind kind, int loan, u64 id, std::string_view ticket = {});
  void send_to_peers(Kind kind, int loan, u64 id, std::string_view ticket = {});

  Endpoint& endpoint_;
  const Membership& membership_;
  const Shape& shape_;
  const Place place_;

  std::mutex mutex_;  ///< Guards the next two. It is never held across a call that may wait for the device.
  std::array<std::optional<OwnLoan>, kMaxLoans> loans_;
  u64 uses_ = 0;

  // Only the thread uses these.
  std::map<std::pair<int, int>, Borrowed> borrowed_;  ///< By rank and loan.
  std::vector<Transfer> transfers_;

  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace crossdock::ep

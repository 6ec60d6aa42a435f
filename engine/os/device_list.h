#pragma once

// Parses the setting rdma_devices, and applies it.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock {

/// A choice of RDMA ports, written as NCCL_IB_HCA is: `[^][=]name[:port],...`. An empty list allows every port.
///
/// A name is a prefix, unless the list starts with `=`. There is one difference from NCCL. In a list without `^`, the
/// full name of a device selects only that device, because a user who writes mlx5_1 doesn't mean mlx5_10 too. So the
/// list never allows a port that NCCL would leave out.
struct DeviceList {
  struct Entry {
    std::string name;  ///< In lower case.
    std::optional<unsigned> port;

    std::string text() const;
  };

  bool excludes = false;
  bool exact = false;
  std::vector<Entry> entries;

  /// Returns nothing for text of another form.
  static std::optional<DeviceList> parse(std::string_view text);
  std::string text() const;

  /// `devices` names every RDMA device of the machine.
  bool matches(const Entry& entry, std::string_view device, unsigned port, std::span<const std::string> devices) const;
  bool allows(std::string_view device, unsigned port, std::span<const std::string> devices) const;
};

}  // namespace crossdock

#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock {

/// A choice of RDMA ports, written as NCCL_IB_HCA is: `[^][=]name[:port],...`. An empty one allows all.
///
/// A name is a prefix unless the list has `=`. But in a list that allows, a device's whole name stands for that device
/// alone: whoever writes mlx5_1 doesn't mean mlx5_10 too. So no port is allowed that NCCL would leave out.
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

  /// `devices` are all that the machine has.
  bool matches(const Entry& entry, std::string_view device, unsigned port, std::span<const std::string> devices) const;
  bool allows(std::string_view device, unsigned port, std::span<const std::string> devices) const;
};

}  // namespace crossdock

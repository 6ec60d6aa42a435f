#pragma once

// Reads the choices that a site has already made for UCX and NCCL. They are the defaults of the RDMA settings, so that
// crossdock's traffic takes the same ports and switch queues as theirs.

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock {

class SiteSettings {
 public:
  struct Value {
    std::string source;  ///< The variable with its value, and the file that set it, if any.
    std::string text;    ///< In the form that crossdock's own setting takes.
  };

  /// Reads NCCL's configuration files. The environment overrides them, as it does for NCCL.
  SiteSettings();

  /// Returns what the site has chosen for a setting, which is named as in the table of settings. UCX's choice comes
  /// first, because crossdock's traffic is more like UCX's than like NCCL's.
  std::vector<Value> values_for(std::string_view setting) const;
  /// Returns one of UCX's or NCCL's variables as it is written. The text is empty if the variable isn't set.
  Value variable(const std::string& name) const;

 private:
  void read_file(const std::string& path);

  std::map<std::string, Value> from_files_;
};

}  // namespace crossdock

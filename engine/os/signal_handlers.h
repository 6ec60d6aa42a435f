#pragma once

#include <csignal>
#include <initializer_list>
#include <map>

namespace crossdock::os {

/// Restores the application's handlers of some signals, which a library replaces with its own when it is loaded.
class SignalHandlerGuard {
 public:
  SignalHandlerGuard(std::initializer_list<int> signals) {
    for (const int number : signals) sigaction(number, nullptr, &before_[number]);
  }
  ~SignalHandlerGuard() {
    for (const auto& [number, action] : before_) sigaction(number, &action, nullptr);
  }

 private:
  std::map<int, struct sigaction> before_;
};

}  // namespace crossdock::os

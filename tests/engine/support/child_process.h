#pragma once

// Runs a function of the test program in a process of its own, which a test can then stop or kill.

#include <sys/types.h>

#include <string>

#include "engine/os/fd.h"

namespace crossdock::testing {

/// One end of the socket between a test and its child. Both methods throw once the other process has gone.
class ProcessPipe {
 public:
  explicit ProcessPipe(os::Fd socket) : socket_(std::move(socket)) {}

  /// The message must not be empty.
  void send(const std::string& message) const;
  std::string receive() const;

 private:
  os::Fd socket_;
};

/// Define one of these at namespace scope for each function that a child may run.
struct ChildProgram {
  ChildProgram(const char* its_name, void (*run)(const ProcessPipe& parent)) noexcept;

  const char* name;
};

/// The child is a new run of this program, so it shares no thread, lock or CUDA context with the test. The destructor
/// kills it.
class ChildProcess : public ProcessPipe {
 public:
  static ChildProcess start(const ChildProgram& program);
  ~ChildProcess() { kill(); }
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  /// These two return once every thread of the child has stopped, or has ended.
  void stop() const;
  void kill();
  void resume() const;

 private:
  ChildProcess(os::Fd socket, pid_t pid) : ProcessPipe(std::move(socket)), pid_(pid) {}

  pid_t pid_;
};

}  // namespace crossdock::testing

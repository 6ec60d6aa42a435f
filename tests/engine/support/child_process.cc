#include "tests/engine/support/child_process.h"

#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <map>

namespace crossdock::testing {
namespace {

constexpr const char* kChildVariable = "ENGINE_TESTS_CHILD";

auto& child_programs() {
  static std::map<std::string, void (*)(const ProcessPipe&)> programs;
  return programs;
}

/// In a child, this runs the child's function in place of the tests. The socket is its standard input.
class RunChildProgram final : public ::testing::EmptyTestEventListener {
  void OnTestProgramStart(const ::testing::UnitTest& /*tests*/) override {
    const char* name = getenv(kChildVariable);  // NOLINT(concurrency-mt-unsafe): no other thread exists
    if (!name) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      child_programs().at(name)(ProcessPipe(os::Fd(STDIN_FILENO, "take the socket")));
    } catch (const std::exception& error) {
      std::fprintf(stderr, "the child %s has failed: %s\n", name, error.what());
    }
    _exit(0);
  }
};

}  // namespace

void ProcessPipe::send(const std::string& message) const {
  if (::send(socket_.get(), message.data(), message.size(), MSG_NOSIGNAL) < 0) throw os::SystemError("send a message");
}

std::string ProcessPipe::receive() const {
  std::string message(1 << 16, 0);
  ssize_t size = 0;
  while ((size = recv(socket_.get(), message.data(), message.size(), 0)) < 0 && errno == EINTR) continue;
  if (size <= 0) throw std::runtime_error("the other process has gone");
  return message.substr(0, static_cast<std::size_t>(size));
}

ChildProgram::ChildProgram(const char* its_name, void (*run)(const ProcessPipe&)) noexcept : name(its_name) {
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): a test program can only end then
  if (child_programs().empty()) ::testing::UnitTest::GetInstance()->listeners().Append(new RunChildProgram);
  child_programs()[name] = run;
}

ChildProcess ChildProcess::start(const ChildProgram& program) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) throw os::SystemError("make sockets");
  os::Fd ours(ends[0], "make sockets");
  const os::Fd theirs(ends[1], "make sockets");

  std::string choice = std::string(kChildVariable) + "=" + program.name;
  std::vector<char*> environment{choice.data()};
  for (char** entry = environ; *entry; ++entry) environment.push_back(*entry);
  environment.push_back(nullptr);
  // The engine looks for its modules beside the path that the program was started by.
  std::string path = std::filesystem::read_symlink("/proc/self/exe");
  const std::array<char*, 2> arguments{path.data(), nullptr};

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  pid_t pid = 0;
  const int failure = posix_spawn(&pid, path.c_str(), &actions, nullptr, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) throw os::SystemError("start a process", failure);
  return {std::move(ours), pid};
}

void ChildProcess::stop() const {
  ::kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void ChildProcess::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
}

void ChildProcess::resume() const { ::kill(pid_, SIGCONT); }

}  // namespace crossdock::testing

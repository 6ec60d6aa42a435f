#pragma once

// The binary interface between NIXL and a plugin, as of NIXL 1.5 with libstdc++. No package ships NIXL's headers.
// Every field and virtual function must stay in this order. tests/integrations/nixl checks the order of the functions
// against NIXL's own plugin.

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace crossdock::nixl {

enum class Status : int {
  in_progress = 1,
  success = 0,
  not_posted = -1,
  invalid_parameter = -2,
  backend = -3,
  repost_active = -7,
  not_supported = -9,
  remote_disconnect = -10,
};

enum class Segment : int { dram = 0, vram = 1 };
enum class Operation : int { read = 0, write = 1 };

using Parameters = std::unordered_map<std::string, std::string>;
using Notifications = std::vector<std::pair<std::string, std::string>>;

struct Init {
  std::string local_agent;
  std::string type;
  Parameters* parameters;
  bool progress_thread;
  std::uint64_t delay_us;
  int sync_mode;
  bool telemetry;
};

struct Blob {
  std::uint64_t address;
  std::uint64_t length;
  std::uint64_t device;
  std::string metadata;
};

/// An opaque handle. NIXL only stores and compares pointers to a Metadata.
struct Metadata;

struct Descriptor {
  std::uint64_t address;
  std::uint64_t length;
  std::uint64_t device;
  Metadata* metadata;
};

struct List {
  void* vtable;
  Segment segment;
  std::vector<Descriptor> descriptors;
};

struct Options {
  std::string notification;
  bool has_notification;
  std::string custom;
};

struct Request {
  virtual ~Request() = default;
};

class Engine {
 public:
  explicit Engine(const Init& init)
      : type_(init.type),
        parameters_(init.parameters ? *init.parameters : Parameters()),
        local_agent_(init.local_agent),
        telemetry_(init.telemetry) {}
  virtual ~Engine() = default;

  virtual bool supportsRemote() const { return true; }
  virtual bool supportsLocal() const { return true; }
  virtual bool supportsNotif() const { return true; }
  virtual std::vector<Segment> getSupportedMems() const { return {Segment::dram, Segment::vram}; }

  virtual Status registerMem(const Blob& blob, const Segment& segment, Metadata*& made) = 0;
  virtual Status deregisterMem(Metadata* metadata) = 0;
  virtual Status connect(const std::string& agent) = 0;
  virtual Status disconnect(const std::string& agent) = 0;
  virtual Status unloadMD(Metadata* metadata) = 0;

  virtual Status prepXfer(const Operation& operation, const List& local, const List& remote, const std::string& agent,
                          Request*& made, const Options* options) = 0;
  virtual Status postXfer(const Operation& operation, const List& local, const List& remote, const std::string& agent,
                          Request*& request, const Options* options) = 0;
  virtual Status checkXfer(Request* request) = 0;
  virtual Status releaseReqH(Request* request) = 0;

  // The functions that aren't supported are declared without their parameters.
  virtual Status prepMemViewOfPeers() { return Status::not_supported; }
  virtual Status prepMemViewHere() { return Status::not_supported; }
  virtual void releaseMemView() {}

  virtual Status getPublicData(const Metadata* metadata, std::string& bytes) = 0;
  virtual Status getConnInfo(std::string& bytes) = 0;
  virtual Status loadRemoteConnInfo(const std::string& agent, const std::string& bytes) = 0;
  virtual Status loadRemoteMD(const Blob& blob, const Segment& segment, const std::string& agent, Metadata*& made) = 0;
  virtual Status loadLocalMD(Metadata* registered, Metadata*& made) = 0;

  virtual Status getNotifs(Notifications& found) = 0;
  virtual Status genNotif(const std::string& agent, const std::string& message) = 0;
  virtual Status queryMem() { return Status::not_supported; }
  virtual Status estimateXferCost() { return Status::not_supported; }

 protected:
  // NIXL reads these fields directly.
  std::string type_;
  Parameters parameters_;
  std::vector<char> telemetry_events_;
  std::mutex telemetry_mutex_;
  bool failed_to_start_ = false;
  std::string local_agent_;
  bool telemetry_;
};

struct Plugin {
  int api_version;
  Engine* (*create)(const Init*);
  void (*destroy)(Engine*);
  const char* (*name)();
  const char* (*version)();
  Parameters (*options)();
  std::vector<Segment> (*segments)();
};

}  // namespace crossdock::nixl

#include "engine/core/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <variant>

#include "engine/os/log.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::string_view kPrefix = "CROSSDOCK_";

std::string recased(std::string_view text, int (*change)(int)) {
  std::string out(text);
  for (char& letter : out) letter = static_cast<char>(change(static_cast<unsigned char>(letter)));
  return out;
}

// Each type parses text, or throws what it expected.
struct Text {
  static constexpr std::string_view kName = "text";
  std::string Settings::* field;

  static std::string parse(std::string_view text) { return std::string(text); }
  static std::string show(const std::string& value) { return value; }
};

struct List {
  static constexpr std::string_view kName = "list";
  std::vector<std::string> Settings::* field;

  static std::vector<std::string> parse(std::string_view text) {
    std::vector<std::string> items;
    std::istringstream in{std::string(text)};
    for (std::string item; std::getline(in >> std::ws, item, ',');) {
      items.push_back(item.substr(0, item.find_last_not_of(' ') + 1));
    }
    return items;
  }
  static std::string show(const std::vector<std::string>& value) { return joined(value, ","); }
};

struct Flag {
  static constexpr std::string_view kName = "flag";
  bool Settings::* field;

  static bool parse(std::string_view text) {
    const std::string word = recased(text, ::tolower);
    if (word == "1" || word == "true" || word == "on") return true;
    if (word == "0" || word == "false" || word == "off") return false;
    throw std::invalid_argument("one of 1, true, on, 0, false and off");
  }
  static std::string show(bool value) { return value ? "on" : "off"; }
};

struct Seconds {
  static constexpr std::string_view kName = "seconds";
  Duration Settings::* field;

  static Duration parse(std::string_view text) {
    double number = 0;
    const auto parsed = std::from_chars(text.begin(), text.end(), number);
    const std::chrono::duration<double> time(number);
    if (parsed.ec != std::errc{} || parsed.ptr != text.end() || !(number > 0) || time > kMaxTimeout) {
      throw std::invalid_argument("a positive number of seconds, up to a year");
    }
    return std::chrono::ceil<Duration>(time);
  }
  static std::string show(Duration value) { return cat(std::chrono::duration<double>(value).count()); }
};

struct Integer {
  static constexpr std::string_view kName = "integer";
  std::uint64_t Settings::* field;
  std::uint64_t least;
  std::uint64_t most;

  std::uint64_t parse(std::string_view text) const {
    std::uint64_t number = 0;
    const auto parsed = std::from_chars(text.begin(), text.end(), number);
    if (parsed.ec != std::errc{} || parsed.ptr != text.end() || number < least || number > most) {
      throw std::invalid_argument(cat("a whole number from ", least, " to ", most));
    }
    return number;
  }
  static std::string show(std::uint64_t value) { return std::to_string(value); }
};

struct OptionalInteger {
  static constexpr std::string_view kName = "integer";
  std::optional<std::uint64_t> Settings::* field;
  std::uint64_t most;

  std::optional<std::uint64_t> parse(std::string_view text) const {
    return text.empty() ? std::nullopt : std::optional(Integer{nullptr, 0, most}.parse(text));
  }
  static std::string show(std::optional<std::uint64_t> value) { return value ? std::to_string(*value) : ""; }
};

struct Row {
  std::string_view name;
  std::variant<Text, List, Flag, Seconds, Integer, OptionalInteger> type;
  std::string_view fallback;
  std::string_view help;

  std::string variable() const { return cat(kPrefix, recased(name, ::toupper)); }
};

constexpr std::uint64_t kTebibyte = std::uint64_t{1} << 40;

constexpr std::array kTable = {
    Row{"listen", Text{&Settings::listen}, "", "host or host:port to listen on; empty picks a routable interface"},
    Row{"transports", List{&Settings::transports}, "", "the transports allowed, best first; empty allows all"},
    Row{"timeout", Seconds{&Settings::timeout}, "10", "how long a peer may make no progress"},
    Row{"threads", Integer{&Settings::threads, 0, 64}, "0", "threads that move bulk data; 0 picks 1 to 4 by the cores"},
    Row{"tcp_streams", Integer{&Settings::tcp_streams, 0, 32}, "0",
        "TCP connections for bulk data to one peer; 0 picks 2 to 4 by the cores"},
    Row{"queue_depth", Integer{&Settings::queue_depth, 1, kMaxQueueDepth}, "8",
        "slices in flight on one connection, or kernels on one GPU"},
    Row{"shm_cross_memory", Flag{&Settings::shm_cross_memory}, "on",
        "copy a local peer's ordinary memory by process_vm_readv and process_vm_writev"},
    Row{"cuda_max_sms", Integer{&Settings::cuda_max_sms, 0, 1024}, "0",
        "the most SMs that a copy kernel takes; 0 is no cap"},
    Row{"staging_bytes", Integer{&Settings::staging_bytes, 4 << 20, kTebibyte}, "67108864",
        "pinned memory that carries GPU data over host transports"},
    Row{"registration_cache_bytes", Integer{&Settings::registration_cache_bytes, 0, 1024 * kTebibyte}, "8589934592",
        "GPU memory that stays in the registration cache while nothing uses it"},
    Row{"rdma_devices", List{&Settings::rdma_devices}, "",
        "the RDMA devices allowed, as mlx5_0 or mlx5_0:1; empty allows all"},
    Row{"rdma_gid_index", OptionalInteger{&Settings::rdma_gid_index, 255}, "",
        "the GID to use on each port; empty finds a routable one"},
    Row{"rdma_queue_pairs", Integer{&Settings::rdma_queue_pairs, 1, kMaxQueuePairs}, "4",
        "queue pairs between one NIC here and one of a peer"},
    Row{"rdma_service_level", Integer{&Settings::rdma_service_level, 0, 15}, "0",
        "the InfiniBand service level, or RoCE's VLAN priority"},
    Row{"rdma_traffic_class", Integer{&Settings::rdma_traffic_class, 0, 255}, "0",
        "RoCE's traffic class: four times the DSCP, plus the ECN bits"},
    Row{"rdma_relaxed_ordering", Flag{&Settings::rdma_relaxed_ordering}, "on", "let a NIC reorder its PCIe writes"},
};

void warn_of_unknown(std::string_view name) {
  log(LogLevel::warning, cat(printable(name), " is not a setting; `crossdock info` lists them"));
}

void warn_of_unknown_variables() {
  for (char** entry = environ; *entry; ++entry) {
    const std::string_view assignment = *entry;
    const std::string_view variable = assignment.substr(0, assignment.find('='));
    if (variable.starts_with(kPrefix) && std::ranges::count(kTable, variable, &Row::variable) == 0) {
      warn_of_unknown(variable);
    }
  }
}

}  // namespace

std::vector<std::string> setting_names() {
  std::vector<std::string> names;
  for (const Row& row : kTable) names.emplace_back(row.name);
  return names;
}

Settings Settings::from_environment(const std::map<std::string, std::string>& given) {
  warn_of_unknown_variables();
  for (const auto& [name, value] : given) {
    if (std::ranges::count(kTable, name, &Row::name) == 0) warn_of_unknown(name);
  }
  Settings settings;
  for (const Row& row : kTable) {
    const auto argument = given.find(std::string(row.name));
    const bool is_given = argument != given.end() && !argument->second.empty();
    // NOLINTNEXTLINE(concurrency-mt-unsafe): we never set any
    const char* variable = std::getenv(row.variable().c_str());
    const std::string_view inherited = variable && *variable != '\0' ? variable : row.fallback;
    const std::string_view text = is_given ? argument->second : inherited;
    try {
      std::visit([&](const auto& type) { settings.*type.field = type.parse(text); }, row.type);
    } catch (const std::invalid_argument& expected) {
      throw std::invalid_argument(cat(is_given ? argument->first : row.variable(), " is '", printable(text),
                                      "', but must be ", expected.what()));
    }
  }
  const unsigned cores = os::usable_cores();
  if (settings.threads == 0) settings.threads = std::min(cores, 4U);
  if (settings.tcp_streams == 0) settings.tcp_streams = std::clamp(cores / 2, 2U, 4U);
  return settings;
}

std::vector<SettingInfo> Settings::describe() const {
  std::vector<SettingInfo> rows;
  for (const Row& row : kTable) {
    std::visit(
        [&](const auto& type) {
          rows.push_back({.name = std::string(row.name),
                          .variable = row.variable(),
                          .type = std::string(type.kName),
                          .default_value = std::string(row.fallback),
                          .value = type.show(this->*type.field),
                          .help = std::string(row.help)});
        },
        row.type);
  }
  return rows;
}

}  // namespace crossdock

#include "engine/os/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>
#include <variant>

#include "engine/os/interfaces.h"
#include "engine/os/log.h"
#include "engine/os/setting_text.h"
#include "engine/os/site_settings.h"
#include "engine/os/socket.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::string_view kPrefix = "CROSSDOCK_";

template <class Value>
Value or_expected(std::optional<Value> parsed, std::string_view expected) {
  if (!parsed) throw std::invalid_argument(std::string(expected));
  return std::move(*parsed);
}

bool is_within(double number, std::uint64_t least, std::uint64_t most) {
  return number >= static_cast<double>(least) && number <= static_cast<double>(most);
}

// Each struct below is one type of setting. Its `parse` throws a phrase that says what was expected.
struct Text {
  static constexpr std::string_view kName = "text";
  std::string Settings::* field;

  static std::string parse(std::string_view text) { return std::string(text); }
  static std::string show(const std::string& value) { return value; }
};

struct Transports {
  static constexpr std::string_view kName = "list";
  std::vector<std::string> Settings::* field;

  static std::vector<std::string> parse(std::string_view text) {
    std::string names = setting_text::lower_case(text);
    std::ranges::replace(names, '-', '_');
    std::vector<std::string> items = setting_text::items(names);
    if ((items.empty() && !text.empty()) ||
        fmt::format("{}", fmt::join(items, "")).find_first_of("[]") != std::string::npos) {
      throw std::invalid_argument("a list that isn't empty, such as shm,tcp");
    }
    return items;
  }
  static std::string show(const std::vector<std::string>& value) { return fmt::format("{}", fmt::join(value, ",")); }
};

struct Devices {
  static constexpr std::string_view kName = "list";
  DeviceList Settings::* field;

  static DeviceList parse(std::string_view text) {
    return or_expected(DeviceList::parse(text),
                       "a list such as mlx5_0,mlx5_1:1, which may start with ^ to exclude, and = for whole names");
  }
  static std::string show(const DeviceList& value) { return value.text(); }
};

struct Flag {
  static constexpr std::string_view kName = "flag";
  bool Settings::* field;

  static bool parse(std::string_view text) {
    return or_expected(setting_text::flag(text), "one of on, yes, true, 1, off, no, false and 0");
  }
  static std::string show(bool value) { return value ? "on" : "off"; }
};

struct OptionalFlag {
  static constexpr std::string_view kName = Flag::kName;
  std::optional<bool> Settings::* field;

  static std::optional<bool> parse(std::string_view text) {
    return text.empty() ? std::nullopt : std::optional(Flag::parse(text));
  }
  static std::string show(std::optional<bool> value) { return value ? Flag::show(*value) : ""; }
};

struct Seconds {
  static constexpr std::string_view kName = "seconds";
  Duration Settings::* field;

  static Duration parse(std::string_view text) {
    if (text.empty()) return {};  // The default depends on other settings.
    const std::chrono::duration<double> time(setting_text::seconds(text).value_or(0));
    if (time <= 0s || time > kMaxTimeout) {
      throw std::invalid_argument("a positive time of up to a year, such as 10, 10s, 500ms or 2min");
    }
    return std::max(std::chrono::round<Duration>(time), Duration{1});
  }
  static std::string show(Duration value) { return fmt::format("{:g}", std::chrono::duration<double>(value).count()); }
};

struct Integer {
  static constexpr std::string_view kName = "integer";
  std::uint64_t Settings::* field;
  std::uint64_t least;
  std::uint64_t most;

  std::uint64_t parse(std::string_view text) const {
    const double number = setting_text::number(text).value_or(-1);
    if (!is_within(number, least, most) || number != std::floor(number)) {
      throw std::invalid_argument(fmt::format("a whole number from {} to {}", least, most));
    }
    return static_cast<std::uint64_t>(number);
  }
  static std::string show(std::uint64_t value) { return std::to_string(value); }
};

struct Size {
  static constexpr std::string_view kName = Integer::kName;
  std::uint64_t Settings::* field;
  std::uint64_t least;
  std::uint64_t most;

  std::uint64_t parse(std::string_view text) const {
    const double size = setting_text::bytes(text).value_or(-1);
    // 0.1GiB is rounded down, but a bare 1.5 is refused, because the user has left out the unit.
    const double bare = setting_text::number(text).value_or(0);
    if (!is_within(size, least, most) || bare != std::floor(bare)) {
      throw std::invalid_argument(fmt::format(
          "from {} MiB to {} TiB, in bytes or with a binary unit: KiB, MiB, GiB or TiB", least >> 20, most >> 40));
    }
    return static_cast<std::uint64_t>(size);
  }
  static std::string show(std::uint64_t value) { return Integer::show(value); }
};

struct OptionalInteger {
  static constexpr std::string_view kName = "integer";
  std::optional<std::uint64_t> Settings::* field;
  std::uint64_t most;

  // NCCL writes -1 for none.
  std::optional<std::uint64_t> parse(std::string_view text) const {
    return text.empty() || text == "-1" ? std::nullopt : std::optional(Integer{nullptr, 0, most}.parse(text));
  }
  static std::string show(std::optional<std::uint64_t> value) { return value ? std::to_string(*value) : ""; }
};

struct Row {
  std::string_view name;
  std::variant<Text, Transports, Devices, Flag, OptionalFlag, Seconds, Integer, Size, OptionalInteger> type;
  std::string_view fallback;
  std::string_view help;

  std::string variable() const { return fmt::format("{}{}", kPrefix, setting_text::upper_case(name)); }

  static bool means_default(std::string_view text) {
    const std::string word = setting_text::lower_case(text);
    return word == "auto" || word == "default";
  }

  /// Throws a phrase that says what was expected.
  void store(Settings& settings, std::string_view text) const {
    const bool is_list = std::holds_alternative<Transports>(type) || std::holds_alternative<Devices>(type);
    if (is_list && setting_text::lower_case(text) == "all") text = fallback;
    std::visit([&](const auto& kind) { settings.*kind.field = kind.parse(text); }, type);
  }
};

constexpr std::uint64_t kMaxTcpStreams = 32;
constexpr std::uint64_t kTebibyte = std::uint64_t{1} << 40;

constexpr std::array kTable = {
    Row{"listen", Text{&Settings::listen}, "",
        "host or host:port to listen on, or several of them; empty picks a routable interface"},
    Row{"encrypt", Flag{&Settings::encrypt}, "on", "encrypt the data that tcp carries, unless both ends turn this off"},
    Row{"compress", OptionalFlag{&Settings::compress}, "",
        "compress floating-point data that goes as messages; empty does so where that is measured to be faster"},
    Row{"transports", Transports{&Settings::transports}, "",
        "the transports allowed, best first; empty allows all but nccl"},
    Row{"timeout", Seconds{&Settings::timeout}, "10", "how long a peer may make no progress"},
    Row{"threads", Integer{&Settings::threads, 0, 64}, "0", "threads that move bulk data; 0 picks 1 to 4 by the cores"},
    Row{"tcp_streams", Integer{&Settings::tcp_streams, 0, kMaxTcpStreams}, "0",
        "the most TCP connections for bulk data to one peer; 0 picks 32"},
    Row{"queue_depth", Integer{&Settings::queue_depth, 1, kMaxQueueDepth}, "8",
        "slices in flight on one connection, or kernels on one GPU"},
    Row{"shm_cross_memory", Flag{&Settings::shm_cross_memory}, "on",
        "copy a local peer's ordinary memory by process_vm_readv and process_vm_writev"},
    Row{"cuda_max_sms", Integer{&Settings::cuda_max_sms, 0, 1024}, "0",
        "the most SMs that a copy kernel takes; 0 picks 24 between two GPUs, and no cap within one"},
    Row{"staging_bytes", Size{&Settings::staging_bytes, 4 << 20, kTebibyte}, "67108864",
        "pinned memory that carries GPU data over host transports"},
    Row{"registration_cache_bytes", Size{&Settings::registration_cache_bytes, 0, 1024 * kTebibyte}, "8589934592",
        "GPU memory that stays in the registration cache while nothing uses it"},
    Row{"nccl_communicators", Integer{&Settings::nccl_communicators, 1, 4096}, "16",
        "NCCL communicators past which idle ones are closed"},
    Row{"rdma_devices", Devices{&Settings::rdma_devices}, "",
        "the RDMA ports allowed, as for NCCL_IB_HCA; empty allows all"},
    Row{"rdma_gid_index", OptionalInteger{&Settings::rdma_gid_index, 255}, "",
        "the GID to use on each port; empty finds a routable one"},
    Row{"rdma_queue_pairs", Integer{&Settings::rdma_queue_pairs, 1, kMaxQueuePairs}, "4",
        "queue pairs between one NIC here and one of a peer"},
    Row{"rdma_service_level", Integer{&Settings::rdma_service_level, 0, 15}, "0",
        "the InfiniBand service level, or RoCE's VLAN priority"},
    Row{"rdma_traffic_class", OptionalInteger{&Settings::rdma_traffic_class, 255}, "",
        "RoCE's traffic class: four times the DSCP, plus the ECN bits; empty takes the port's, or else 106"},
    Row{"rdma_pkey", OptionalInteger{&Settings::rdma_pkey, 0xffff}, "",
        "the InfiniBand partition; empty takes the first of which the port is a full member"},
    Row{"rdma_pkey_index", OptionalInteger{&Settings::rdma_pkey_index, 0xffff}, "",
        "the partition by its index on each port, unless its key is set"},
    Row{"rdma_retry_timeout", Seconds{&Settings::rdma_retry_timeout}, "",
        "how long a NIC resends packets that get no answer; empty is 3/4 of the stall timeout"},
    Row{"rdma_stall_timeout", Seconds{&Settings::rdma_stall_timeout}, "",
        "how long a rail may complete nothing; empty picks 1 to 2.5 s by the timeout"},
    Row{"rdma_relaxed_ordering", Flag{&Settings::rdma_relaxed_ordering}, "on", "let a NIC reorder its PCIe writes"},
};

/// A value, and the name that the user gave it under.
struct Assignment {
  std::string name;
  std::string text;
};

/// The key is the setting's name in the table.
using Assignments = std::map<std::string_view, Assignment>;

void assign(Assignments& all, std::string_view name, std::size_t prefix_length, std::string_view value) {
  const std::string key = setting_text::lower_case(setting_text::unwrapped(name).substr(prefix_length));
  const auto row = std::ranges::find(kTable, key, &Row::name);
  if (row == kTable.end()) {
    return log(LogLevel::warning, fmt::format("{} is not a setting; `crossdock info` lists them", printable(name)));
  }
  const std::string_view text = setting_text::unwrapped(value);
  if (text.empty()) return;
  const Assignment& first = all.try_emplace(row->name, std::string(name), std::string(text)).first->second;
  if (first.name != name && first.text != text) {
    throw std::invalid_argument(
        fmt::format("{} and {} differ; set only one of them", printable(first.name), printable(name)));
  }
}

Assignments assignments_of(const std::map<std::string, std::string>& given) {
  Assignments inherited;
  for (char** entry = environ; entry && *entry; ++entry) {
    const std::string_view line = *entry;
    const std::string_view name = line.substr(0, line.find('='));
    if (name.size() < line.size() && setting_text::upper_case(name.substr(0, kPrefix.size())) == kPrefix) {
      assign(inherited, name, kPrefix.size(), line.substr(name.size() + 1));
    }
  }
  Assignments all;
  for (const auto& [name, value] : given) assign(all, name, 0, value);
  all.merge(inherited);
  return all;
}

// The variable is another library's, so a value that this one can't use is no error.
void take_site_default(Settings& settings, const Row& row, const SiteSettings& site) {
  for (const SiteSettings::Value& value : site.values_for(row.name)) {
    try {
      row.store(settings, value.text);
      settings.site_sources.emplace(row.name, value.source);
      return;
    } catch (const std::invalid_argument& expected) {
      log(LogLevel::warning, fmt::format("{} is ignored, because {} must be {}", printable(value.source),
                                         row.variable(), expected.what()));
    }
  }
}

void derive_rdma_defaults(Settings& settings) {
  // The user's own choice of a partition overrides the site's, though the two are written in different ways.
  if (settings.rdma_pkey_index && !settings.site_sources.contains("rdma_pkey_index") &&
      settings.site_sources.erase("rdma_pkey") > 0)
    settings.rdma_pkey.reset();
  if (settings.rdma_stall_timeout == 0s) {
    settings.rdma_stall_timeout =
        std::max(std::clamp<Duration>(settings.timeout / 4, 1s, 2500ms), settings.rdma_retry_timeout / 3 * 4);
  }
  if (settings.rdma_retry_timeout == 0s) settings.rdma_retry_timeout = settings.rdma_stall_timeout / 4 * 3;
}

Settings settings_from(const Assignments& assignments) {
  Settings settings;
  const SiteSettings site;
  for (const Row& row : kTable) {
    const auto found = assignments.find(row.name);
    const bool is_set = found != assignments.end() && !Row::means_default(found->second.text);
    const std::string_view text = is_set ? found->second.text : row.fallback;
    try {
      row.store(settings, text);
    } catch (const std::invalid_argument& expected) {
      throw std::invalid_argument(
          fmt::format("{} is '{}', but must be {}", found->second.name, printable(text), expected.what()));
    }
    if (!is_set) take_site_default(settings, row, site);
  }
  derive_rdma_defaults(settings);
  const unsigned cores = os::usable_cores();
  if (settings.threads == 0) settings.threads = std::min(cores, 4U);
  if (settings.tcp_streams == 0) settings.tcp_streams = kMaxTcpStreams;
  return settings;
}

}  // namespace

std::vector<std::string> setting_names() {
  std::vector<std::string> names;
  for (const Row& row : kTable) names.emplace_back(row.name);
  return names;
}

Settings Settings::from_environment(const std::map<std::string, std::string>& given) {
  return settings_from(assignments_of(given));
}

Settings Settings::resolved(const std::map<std::string, std::string>& given) {
  const Assignments assignments = assignments_of(given);
  Settings settings = settings_from(assignments);
  try {
    settings.listen_addresses =
        os::Address::parse_list(settings.listen.empty() ? os::default_host() : settings.listen, true);
    settings.listen = settings.listen_addresses.front().text();
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(fmt::format("{} has a {}", assignments.at("listen").name, error.what()));
  }
  return settings;
}

bool Settings::asks_for(std::string_view transport) const {
  if (!transports.empty()) return std::ranges::count(transports, transport) > 0;
  return transport == "rdma" && ((!rdma_devices.entries.empty() && !site_sources.contains("rdma_devices")) ||
                                 (rdma_gid_index && !site_sources.contains("rdma_gid_index")));
}

std::vector<SettingInfo> Settings::describe() const {
  std::vector<SettingInfo> rows;
  for (const Row& row : kTable) {
    const auto site = site_sources.find(row.name);
    std::visit(
        [&](const auto& type) {
          rows.push_back({.name = std::string(row.name),
                          .variable = row.variable(),
                          .type = std::string(type.kName),
                          .default_value = std::string(row.fallback),
                          .value = type.show(this->*type.field),
                          .help = std::string(row.help),
                          .site = site == site_sources.end() ? "" : site->second});
        },
        row.type);
  }
  return rows;
}

}  // namespace crossdock

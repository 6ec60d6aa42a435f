#include "engine/os/device_list.h"

#include <algorithm>
#include <charconv>

#include "engine/os/setting_text.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

std::string_view take_modifiers(std::string_view& text) {
  const std::string_view modifiers = text.substr(0, text.find_first_not_of("^= "));
  text.remove_prefix(modifiers.size());
  return modifiers;
}

// NCCL's rail and plane may follow the port. They don't affect which ports are used.
std::optional<DeviceList::Entry> parse_device_entry(std::string_view text) {
  DeviceList::Entry entry{std::string(text.substr(0, text.find(':')))};
  const std::string_view fields = text.substr(entry.name.size());
  const bool is_name = !entry.name.empty() && entry.name.front() >= 'a' &&
                       entry.name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-.") == std::string::npos;
  const bool are_numbers = fields.find_first_not_of(":0123456789") == std::string_view::npos;
  if (!is_name || !are_numbers || std::ranges::count(fields, ':') > 3) return {};
  if (fields.size() > 1 && fields[1] != ':' &&
      std::from_chars(fields.begin() + 1, fields.end(), entry.port.emplace()).ec != std::errc{}) {
    return {};
  }
  return entry;
}

}  // namespace

std::string DeviceList::Entry::text() const { return port ? fmt::format("{}:{}", name, *port) : name; }

std::optional<DeviceList> DeviceList::parse(std::string_view text) {
  DeviceList list;
  if (text.empty()) return list;
  const std::string_view modifiers = take_modifiers(text);
  const auto carets = std::ranges::count(modifiers, '^');
  if (carets > 1) return {};
  list.excludes = carets == 1;
  list.exact = modifiers.find('=') != std::string_view::npos;
  for (const std::string& item : setting_text::items(setting_text::lower_case(text))) {
    std::string_view rest = item;
    const std::string_view repeated = take_modifiers(rest);
    std::optional<Entry> entry = parse_device_entry(rest);
    if (!entry || (!repeated.empty() && repeated != modifiers)) return {};
    list.entries.push_back(std::move(*entry));
  }
  return list.entries.empty() ? std::nullopt : std::optional(list);
}

std::string DeviceList::text() const {
  std::vector<std::string> texts;
  for (const Entry& entry : entries) texts.push_back(entry.text());
  return fmt::format("{}{}{}", excludes ? "^" : "", exact ? "=" : "", fmt::join(texts, ","));
}

bool DeviceList::matches(const Entry& entry, std::string_view device, unsigned port,
                         std::span<const std::string> devices) const {
  const std::string name = setting_text::lower_case(device);
  if (entry.port.value_or(port) != port || !name.starts_with(entry.name)) return false;
  if (name == entry.name) return true;
  return !exact && (excludes || std::ranges::count(devices, entry.name, setting_text::lower_case) == 0);
}

bool DeviceList::allows(std::string_view device, unsigned port, std::span<const std::string> devices) const {
  const auto names_it = [&](const Entry& entry) { return matches(entry, device, port, devices); };
  return entries.empty() || std::ranges::any_of(entries, names_it) != excludes;
}

}  // namespace crossdock

#include "engine/ep/checks.h"

#include <stdexcept>

#include "engine/os/text.h"

namespace crossdock::ep {

void require_within(const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least || value > most) {
    throw std::invalid_argument(fmt::format("{} must be from {} to {}, not {}", name, least,
                                            group_digits(static_cast<std::uint64_t>(most)), value));
  }
}

void require_experts_divide(std::int64_t experts, std::int64_t ranks) {
  if (experts % ranks != 0) {
    throw std::invalid_argument(fmt::format("num_experts, {}, must be a multiple of the {} ranks", experts, ranks));
  }
}

Element element_named(const std::string& dtype) {
  if (dtype == "bfloat16") return Element::bf16;
  if (dtype == "float16") return Element::fp16;
  if (dtype == "float32") return Element::fp32;
  throw std::invalid_argument(fmt::format("dtype must be bfloat16, float16 or float32, not {}", printable(dtype)));
}

}  // namespace crossdock::ep

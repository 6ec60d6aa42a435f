#include "engine/wire/control_frames.h"

#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxErrorBytes = 2048;

}  // namespace

std::string preamble() { return Writer().raw(kProtocolMagic).put(kWireVersion).take(); }

std::string frame_header(FrameKind kind, std::size_t body_bytes, std::size_t descriptors) {
  return Writer()
      .put(FrameHeader{static_cast<std::uint32_t>(body_bytes), kind, static_cast<std::uint16_t>(descriptors)})
      .take();
}

std::string frame(FrameKind kind, std::string_view body, std::size_t descriptors) {
  return frame_header(kind, body.size(), descriptors).append(body);
}

void write_error(Writer& out, const Error& error) {
  out.put(error.fault()).text(std::string_view(error.what()).substr(0, kMaxErrorBytes));
}

Error read_error(Reader& in, Fault fault) {
  const bool known = fault >= Fault::failed && fault <= Fault::limit_exceeded;
  const std::string_view message = in.text(kMaxErrorBytes);
  in.finish();
  return {known ? fault : Fault::failed, printable(message)};
}

Error as_error(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return {ours ? ours->fault() : Fault::failed, error.what()};
}

}  // namespace crossdock

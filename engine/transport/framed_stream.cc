#include "engine/transport/framed_stream.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "engine/os/log.h"
#include "engine/os/socket.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kInitialBufferBytes = 4096;
constexpr std::size_t kMaxIdleBufferBytes = 64 << 10;
constexpr std::size_t kMaxSetupBytes = 64 << 10;

}  // namespace

WrongVersion::WrongVersion(std::uint32_t theirs)
    : Error(Fault::no_route, fmt::format("it speaks protocol version {}, and this crossdock speaks version {}; install "
                                         "the same release on both sides",
                                         theirs, kWireVersion)) {}

FramedStream::FramedStream(std::unique_ptr<SocketStream> socket) : socket_(socket.get()), stream_(std::move(socket)) {
  socket_->collect_descriptors_in(&pinned_->descriptors);
}

FramedStream::FramedStream(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}

os::Next FramedStream::await() {
  const std::scoped_lock lock(pinned_->mutex);
  return stream_->await(queued_ > 0, true);
}

void FramedStream::start_tls(TlsRole role, const Key& key) {
  if (in_mid_frame()) throw Malformed("it has sent more in the clear");
  std::string cleartext;
  for (Outgoing& item : std::exchange(output_, {})) {
    cleartext += item.bytes;
    if (!item.descriptors.empty()) socket_->attach(std::move(item.descriptors));
  }
  cleartext.erase(0, std::exchange(sent_, 0));
  auto tls = std::make_unique<TlsStream>(std::move(stream_), role, key, cleartext);
  tls_ = tls.get();
  stream_ = std::move(tls);
  held_by_stream_ = std::exchange(queued_, 0);
  expects_preamble_ = false;
}

std::unique_ptr<Stream> FramedStream::release() {
  if (socket_) socket_->collect_descriptors_in(nullptr);
  return std::move(stream_);
}

void FramedStream::queue(std::string bytes, std::vector<os::Fd> descriptors) {
  queued_ += bytes.size();
  output_.push_back({std::move(bytes), std::move(descriptors)});
}

void FramedStream::flush() {
  const std::scoped_lock lock(pinned_->mutex);
  while (!output_.empty()) {
    // Descriptors travel with the first byte of their frame, so such a frame starts a send.
    if (std::vector<os::Fd>& descriptors = output_.front().descriptors; !descriptors.empty()) {
      if (tls_ && !tls_->finish_handshake()) break;
      socket_->attach(std::exchange(descriptors, {}));
    }
    std::array<iovec, 64> parts;
    std::size_t count = 0;
    for (Outgoing& item : output_) {
      if (count == parts.size() || (count > 0 && !item.descriptors.empty())) break;
      const std::size_t skipped = count == 0 ? sent_ : 0;
      parts[count++] = {item.bytes.data() + skipped, item.bytes.size() - skipped};
    }
    const std::size_t sent = stream_->send(std::span(parts).first(count));
    if (sent == 0) break;
    queued_ -= sent;
    for (sent_ += sent; !output_.empty() && sent_ >= output_.front().bytes.size(); output_.pop_front()) {
      sent_ -= output_.front().bytes.size();
    }
  }
  held_by_stream_ = stream_->flush();
}

bool FramedStream::fill(std::size_t wanted, bool exact) {
  while (unread().size() < wanted) {
    if (begin_ > 0) std::memmove(input_.data(), input_.data() + begin_, unread().size());
    end_ -= std::exchange(begin_, 0);
    if (end_ == 0 && input_.size() > kMaxIdleBufferBytes) input_ = std::vector<char>();
    // The buffer grows with the bytes that have arrived, because the announced length can't be trusted.
    if (end_ == input_.size()) input_.resize(std::max(kInitialBufferBytes, std::min(8 * end_, wanted)));
    const iovec space{input_.data() + end_, (exact ? std::min(wanted, input_.size()) : input_.size()) - end_};
    const std::scoped_lock lock(pinned_->mutex);
    const std::size_t got = stream_->receive({&space, 1});
    if (!std::ranges::all_of(pinned_->descriptors, &os::Fd::operator bool))
      throw os::SystemError("receive descriptors", EMFILE);
    if (pinned_->descriptors.size() > (exact ? 1 : 2 * os::kMaxDescriptorsPerSend))
      throw Malformed("too many descriptors");
    if (got == 0) return false;
    end_ += got;
    bytes_received_ += got;
  }
  return true;
}

std::optional<Frame> FramedStream::receive(std::size_t max_bytes, bool exact) {
  if (expects_preamble_) {
    constexpr std::size_t kPreambleBytes = kProtocolMagic.size() + sizeof kWireVersion;
    if (!fill(kPreambleBytes, exact)) return {};
    Reader in(unread());
    if (in.raw(kProtocolMagic.size()) != kProtocolMagic) throw Malformed("this is not crossdock's protocol");
    if (const auto version = in.get<std::uint32_t>(); version != kWireVersion) throw WrongVersion(version);
    begin_ += kPreambleBytes;
    expects_preamble_ = false;
  }
  if (!fill(sizeof(FrameHeader), exact)) return {};
  const auto header = Reader(unread()).get<FrameHeader>();
  if (header.length > max_bytes) throw Malformed("a frame is too long");
  if (!fill(sizeof header + header.length, exact)) return {};
  std::vector<os::Fd>& descriptors = pinned_->descriptors;
  if (header.descriptors > descriptors.size()) throw Malformed("descriptors are missing");

  const auto taken = descriptors.begin() + header.descriptors;
  Frame whole{header.kind,
              Reader(unread().substr(sizeof header, header.length)),
              {std::make_move_iterator(descriptors.begin()), std::make_move_iterator(taken)}};
  descriptors.erase(descriptors.begin(), taken);
  begin_ += sizeof header + header.length;
  return whole;
}

void FramedStream::skip_input() const {
  std::array<char, kInitialBufferBytes> unwanted;
  recv(socket().get(), unwanted.data(), unwanted.size(), MSG_DONTWAIT);
}

void FramedStream::send_setup(std::string_view body) {
  queue(frame(FrameKind::setup, body));
  flush();
}

void FramedStream::refuse_setup(const Error& error) {
  Writer out;
  write_error(out, error);
  queue(frame(FrameKind::refusal, out.bytes()));
  try {
    flush();
  } catch (const os::SystemError& gone) {
    log(LogLevel::debug, gone.what());
  }
}

std::optional<std::string> FramedStream::receive_setup() {
  flush();
  std::optional<Frame> received = receive(kMaxSetupBytes, true);
  if (!received) return {};
  if (received->kind == FrameKind::setup) return std::string(received->body.rest());
  if (received->kind != FrameKind::refusal) throw Malformed("expected a setup frame");
  const Error error = read_error(received->body, received->body.get<Fault>());
  throw Error(error.fault(), fmt::format("the peer: {}", error.what()));
}

}  // namespace crossdock

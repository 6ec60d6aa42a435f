#include "engine/transport/tls_stream.h"

#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "engine/wire/codec.h"
#include "engine/wire/openssl.h"

namespace crossdock {
namespace {

constexpr std::size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// One system call moves this much ciphertext. It is enough to make the call's own cost small, and it stays in the
// cache.
constexpr std::size_t kBatchBytes = 256 << 10;
// A batch ends with the record that fills it, and a key update may follow.
constexpr std::size_t kBufferBytes = kBatchBytes + 2 * kRecordBytes;
// AES-GCM is safe for about 2^24 records under one key, and OpenSSL doesn't change keys by itself.
constexpr std::uint32_t kRecordsPerKey = 1 << 16;
// TLS needs a name for the pre-shared key. The frame before the handshake has already said which key it is.
constexpr std::string_view kKeyName = "crossdock";
constexpr std::array<unsigned char, 2> kAes128GcmSha256 = {0x13, 0x01};

}  // namespace

/// What OpenSSL calls. These touch only the buffers, so that no other stream runs inside an OpensslScope.
struct TlsStream::Callbacks {
  static SSL_SESSION* make_session(SSL* ssl) {
    const Key& key = static_cast<TlsStream*>(SSL_get_app_data(ssl))->key_;
    SSL_SESSION* session = SSL_SESSION_new();
    if (session &&
        SSL_SESSION_set1_master_key(session, reinterpret_cast<const unsigned char*>(&key), sizeof key) == 1 &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, kAes128GcmSha256.data())) == 1 &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
      return session;
    }
    SSL_SESSION_free(session);
    return nullptr;
  }

  static int use_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** name, std::size_t* length,
                     SSL_SESSION** session) {
    *name = reinterpret_cast<const unsigned char*>(kKeyName.data());
    *length = kKeyName.size();
    *session = make_session(ssl);
    return *session ? 1 : 0;
  }

  static int find_key(SSL* ssl, const unsigned char* /*name*/, std::size_t /*length*/, SSL_SESSION** session) {
    *session = make_session(ssl);
    return *session ? 1 : 0;
  }

  static int write(BIO* bio, const char* data, std::size_t size, std::size_t* written) {
    TlsStream& stream = *static_cast<TlsStream*>(BIO_get_data(bio));
    try {
      stream.write_ciphertext(data, *written = size);
      return 1;
    } catch (const std::exception&) {
      return 0;  // No exception may pass through OpenSSL.
    }
  }

  static int read(BIO* bio, char* data, std::size_t size, std::size_t* got) {
    TlsStream& stream = *static_cast<TlsStream*>(BIO_get_data(bio));
    BIO_clear_retry_flags(bio);
    Records& in = stream.in_;
    *got = std::min(size, in.size());
    if (*got > 0) {
      std::memcpy(data, in.bytes.get() + in.begin, *got);
      in.consume(*got);
      return 1;
    }
    stream.wanted_ = size;
    BIO_set_retry_read(bio);
    return 0;
  }

  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  // These two are never destroyed, because an endpoint may be closed while the process exits.
  static const BIO_METHOD* bio_method() {
    static const BIO_METHOD* const shared = [] {
      BIO_METHOD* method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "crossdock");
      if (!method) throw_openssl_error("set TLS up");
      BIO_meth_set_write_ex(method, write);
      BIO_meth_set_read_ex(method, read);
      BIO_meth_set_ctrl(method, control);
      return method;
    }();
    return shared;
  }

  static SSL_CTX* context() {
    static SSL_CTX* const shared = [] {
      SSL_CTX* made = SSL_CTX_new(TLS_method());
      if (!made || SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) != 1 ||
          SSL_CTX_set_max_proto_version(made, TLS1_3_VERSION) != 1 ||
          SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") != 1 ||
          SSL_CTX_set1_groups_list(made, "X25519") != 1) {
        throw_openssl_error("set TLS up");
      }
      SSL_CTX_set_num_tickets(made, 0);
      SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
      SSL_CTX_clear_options(made, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
      SSL_CTX_set_mode(made, SSL_MODE_RELEASE_BUFFERS);
      SSL_CTX_set_psk_use_session_callback(made, use_key);
      SSL_CTX_set_psk_find_session_callback(made, find_key);
      return made;
    }();
    return shared;
  }
};

char* TlsStream::Records::data() {
  if (!bytes) bytes = std::make_unique_for_overwrite<char[]>(kBufferBytes);
  return bytes.get();
}

void TlsStream::Records::consume(std::size_t count) {
  begin += count;
  if (begin == end) begin = end = 0;
}

void TlsStream::Records::release_if_empty() {
  if (size() == 0) bytes.reset();
}

TlsStream::TlsStream(std::unique_ptr<Stream> inner, TlsRole role, const Key& key, std::string_view cleartext)
    : inner_(std::move(inner)), key_(key), ssl_(nullptr, [](SSL* ssl) { OpensslScope::free(SSL_free, ssl); }) {
  const OpensslScope scope;
  ssl_.reset(SSL_new(Callbacks::context()));
  BIO* const bio = ssl_ ? BIO_new(Callbacks::bio_method()) : nullptr;
  if (!bio) throw_openssl_error("start TLS");
  BIO_set_data(bio, this);
  SSL_set_bio(ssl_.get(), bio, bio);
  SSL_set_app_data(ssl_.get(), this);
  if (role == TlsRole::client) {
    // No authority is trusted, so a server that offers a certificate in place of the key is refused.
    SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(ssl_.get());
  } else {
    SSL_set_accept_state(ssl_.get());
  }
  if (!cleartext.empty()) write_ciphertext(cleartext.data(), cleartext.size());
}

TlsStream::~TlsStream() = default;

void TlsStream::write_ciphertext(const char* data, std::size_t size) {
  // Only a peer that keeps asking for key updates, and reads nothing, can fill the buffer.
  if (size > kBufferBytes - out_.end) throw Malformed("it asks for more than it reads");
  std::memcpy(out_.data() + out_.end, data, size);
  out_.end += size;
}

template <class Call>
bool TlsStream::call_openssl(std::string_view doing, const Call& call) {
  if (tls_failure_) std::rethrow_exception(tls_failure_);
  try {
    const OpensslScope scope;
    wanted_ = 0;
    if (call() == 1) return true;
    if (wanted_ == 0) throw_openssl_error(doing);
    return false;
  } catch (const std::exception&) {
    tls_failure_ = std::current_exception();
    throw;
  }
}

bool TlsStream::read_inner(std::size_t most) {
  const iovec space{in_.data(), std::min(most, kBatchBytes)};
  in_.end = inner_->receive({&space, 1});
  return in_.end > 0;
}

// It sends before it reads, because a socket says only once that its connection was refused.
bool TlsStream::advance_handshake() {
  while (!established_) {
    established_ = call_openssl("authenticate the peer", [this] {
      return SSL_do_handshake(ssl_.get()) == 1 ? SSL_session_reused(ssl_.get()) : 0;
    });
    flush();
    if (!established_ && !read_inner(wanted_)) return false;
  }
  return true;
}

bool TlsStream::finish_handshake() { return advance_handshake() && flush() == 0; }

// A failure is final even if its cause would pass, because the caller can't tell how much of its data was taken.
std::size_t TlsStream::flush() {
  if (send_failure_) std::rethrow_exception(send_failure_);
  try {
    while (out_.size() > 0) {
      const iovec unsent{out_.data() + out_.begin, out_.size()};
      const std::size_t sent = inner_->send({&unsent, 1});
      out_.consume(sent);
      if (sent < unsent.iov_len) break;
    }
  } catch (const std::exception&) {
    send_failure_ = std::current_exception();
    throw;
  }
  return out_.size();
}

void TlsStream::encrypt(const void* data, std::size_t size) {
  if (++records_under_key_ == kRecordsPerKey) {
    records_under_key_ = 0;
    call_openssl("change keys", [this] { return SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED); });
  }
  std::size_t written = 0;
  if (!call_openssl("encrypt", [&] { return SSL_write_ex(ssl_.get(), data, size, &written); })) {
    tls_failure_ = std::make_exception_ptr(Malformed("it has begun another handshake"));
    std::rethrow_exception(tls_failure_);
  }
}

std::size_t TlsStream::decrypt(void* data, std::size_t size) {
  std::size_t got = 0;
  has_plaintext_ = false;
  call_openssl("decrypt", [&] {
    const int result = SSL_read_ex(ssl_.get(), data, size, &got);
    has_plaintext_ = SSL_pending(ssl_.get()) > 0;
    return result;
  });
  return got;
}

// Short runs are gathered into whole records, because each record has a cost of its own at both ends.
std::size_t TlsStream::send(std::span<const iovec> data) {
  if (!advance_handshake() || flush() > 0) return 0;
  std::array<char, kRecordBytes> gathered;
  std::size_t filled = 0;
  std::size_t taken = 0;
  for (const iovec& part : data) {
    const char* rest = static_cast<const char*>(part.iov_base);
    for (std::size_t left = part.iov_len; left > 0;) {
      const std::size_t length = std::min(left, kRecordBytes - filled);
      const char* record = rest;
      if (length < kRecordBytes) {
        std::memcpy(gathered.data() + filled, rest, length);
        record = gathered.data();
      }
      rest += length;
      left -= length;
      taken += length;
      filled += length;
      if (filled < kRecordBytes) continue;
      encrypt(record, std::exchange(filled, 0));
      if (out_.end >= kBatchBytes && flush() > 0) return taken;
    }
  }
  if (filled > 0) encrypt(gathered.data(), filled);
  flush();
  // A thread may send while the connection's task sleeps, and then no `await` follows.
  if (taken < kBatchBytes) out_.release_if_empty();
  return taken;
}

// The bytes that came before a failure are delivered first, and the next call throws.
std::size_t TlsStream::receive(std::span<const iovec> buffers) {
  if (receive_failure_) std::rethrow_exception(receive_failure_);
  if (!advance_handshake()) return 0;
  bool inner_has_more = true;  // After a short read, it is not worth another system call.
  std::size_t total = 0;
  try {
    for (const iovec& part : buffers) {
      for (std::size_t done = 0, got = 0; done < part.iov_len; done += got, total += got) {
        if (!holds_input()) {
          if (!inner_has_more || !read_inner(kBatchBytes)) return total;
          inner_has_more = in_.size() == kBatchBytes;
        }
        got = decrypt(static_cast<char*>(part.iov_base) + done, part.iov_len - done);
      }
    }
  } catch (const std::exception&) {
    receive_failure_ = std::current_exception();
    if (total == 0) throw;
  }
  return total;
}

os::Next TlsStream::await(bool sending, bool receiving) {
  if (receive_failure_) std::rethrow_exception(receive_failure_);
  const bool was_established = established_;
  const bool ready = advance_handshake();
  const bool has_output = flush() > 0;
  if (ready && !was_established) return os::Next::again();
  if (receiving && holds_input()) return os::Next::again();
  in_.release_if_empty();
  out_.release_if_empty();
  return inner_->await(has_output || (ready && sending), receiving || !ready);
}

}  // namespace crossdock

#pragma once

#include <exception>
#include <memory>
#include <string_view>

#include "engine/transport/stream.h"
#include "engine/wire/secrets.h"

struct ssl_st;

namespace crossdock {

enum class TlsRole : std::uint8_t { client, server };

/// TLS 1.3 over another stream. The two ends authenticate each other by a pre-shared key, and add an ephemeral key
/// exchange, so that a key which leaks later reveals nothing that was sent.
///
/// No byte moves until the handshake is over. No byte reaches the caller before its record has been authenticated.
class TlsStream final : public Stream {
 public:
  /// `cleartext` is sent as it is, ahead of the handshake.
  TlsStream(std::unique_ptr<Stream> inner, TlsRole role, const Key& key, std::string_view cleartext = {});
  ~TlsStream() override;

  /// Takes the handshake as far as it can go. Returns whether it is over, and all of it has been sent. The handshake
  /// reads no byte beyond its own, so the inner stream can then carry something else.
  bool finish_handshake();

  std::size_t send(std::span<const iovec> data) override;
  std::size_t receive(std::span<const iovec> buffers) override;
  std::size_t flush() override;
  os::Next await(bool sending, bool receiving) override;

 private:
  /// Ciphertext on its way to or from the inner stream. An idle connection has no memory here.
  struct Records {
    std::unique_ptr<char[]> bytes;
    std::size_t begin = 0;
    std::size_t end = 0;

    std::size_t size() const { return end - begin; }
    /// Returns the first byte of the buffer, which this allocates if need be.
    char* data();
    void consume(std::size_t count);
    void release_if_empty();
  };
  struct Callbacks;

  bool holds_input() const { return in_.size() > 0 || has_plaintext_; }
  bool advance_handshake();
  void encrypt(const void* data, std::size_t size);
  void write_ciphertext(const char* data, std::size_t size);
  /// Reads from the inner stream into `in_`, which is empty. Returns whether anything has come.
  bool read_inner(std::size_t most);
  /// Returns 0 if more ciphertext is needed.
  std::size_t decrypt(void* data, std::size_t size);
  /// Returns whether the call of OpenSSL has succeeded, or false if it lacked input. Any other failure is final.
  template <class Call>
  bool call_openssl(std::string_view doing, const Call& call);

  const std::unique_ptr<Stream> inner_;
  const Key key_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  Records out_;
  Records in_;
  std::uint32_t records_under_key_ = 0;
  bool established_ = false;
  bool has_plaintext_ = false;  ///< OpenSSL holds the rest of a record that it has decrypted.
  std::size_t wanted_ = 0;      ///< How many more bytes OpenSSL's last call wanted than had come.
  // Each failure is thrown again by every later call that it concerns. Input can still be read after a send has failed.
  std::exception_ptr tls_failure_;
  std::exception_ptr send_failure_;
  std::exception_ptr receive_failure_;
};

}  // namespace crossdock

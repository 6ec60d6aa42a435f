#include "engine/wire/secrets.h"

#include <openssl/core_names.h>
#include <openssl/err.h>
#include <openssl/evp.h>

#include <cstring>

#include "engine/wire/codec.h"
#include "engine/wire/openssl.h"

namespace crossdock {
namespace {

using Digest = std::array<unsigned char, 32>;
using MacContext = std::unique_ptr<EVP_MAC_CTX, decltype(&EVP_MAC_CTX_free)>;

template <class T>
T first_bytes_of(const Digest& digest) {
  T value{};
  std::memcpy(static_cast<void*>(&value), digest.data(), sizeof value);
  return value;
}

// Looking an algorithm up takes a global lock, and far longer than a short HMAC, so each HMAC starts from a copy of
// this context. It is never destroyed, because an endpoint may be closed while the process exits.
const EVP_MAC_CTX* blank_hmac() {
  static const EVP_MAC_CTX* const blank = [] {
    EVP_MAC* const algorithm = EVP_MAC_fetch(nullptr, OSSL_MAC_NAME_HMAC, nullptr);
    EVP_MAC_CTX* const context = algorithm ? EVP_MAC_CTX_new(algorithm) : nullptr;
    EVP_MAC_free(algorithm);
    std::string digest = "SHA256";
    const std::array parameters = {OSSL_PARAM_construct_utf8_string(OSSL_MAC_PARAM_DIGEST, digest.data(), 0),
                                   OSSL_PARAM_construct_end()};
    if (!context || EVP_MAC_CTX_set_params(context, parameters.data()) != 1) throw_openssl_error("set HMAC up");
    return context;
  }();
  return blank;
}

}  // namespace

Key derive_key(const Key& secret, Purpose purpose, std::string_view context) {
  const OpensslScope scope;
  const MacContext hmac(EVP_MAC_CTX_dup(blank_hmac()), EVP_MAC_CTX_free);
  const auto label = static_cast<unsigned char>(purpose);
  Digest digest{};
  std::size_t length = 0;
  if (!hmac || EVP_MAC_init(hmac.get(), reinterpret_cast<const unsigned char*>(&secret), sizeof secret, nullptr) != 1 ||
      EVP_MAC_update(hmac.get(), &label, 1) != 1 ||
      EVP_MAC_update(hmac.get(), reinterpret_cast<const unsigned char*>(context.data()), context.size()) != 1 ||
      EVP_MAC_final(hmac.get(), digest.data(), &length, digest.size()) != 1) {
    throw_openssl_error("derive a key");
  }
  return first_bytes_of<Key>(digest);
}

TicketProof TicketProver::prove(const Credential& credential) {
  if (!last_tag_ || credential.key != last_key_) {
    last_tag_ = derive_key(credential.key, purpose_, {reinterpret_cast<const char*>(&scope_), sizeof scope_});
    last_key_ = credential.key;
  }
  return {credential.id, last_tag_};
}

Incarnation incarnation_of(const PublicKey& key) {
  const OpensslScope scope;
  Digest digest{};
  if (EVP_Digest(key.data(), key.size(), digest.data(), nullptr, EVP_sha256(), nullptr) != 1) {
    throw_openssl_error("hash a public key");
  }
  return first_bytes_of<Incarnation>(digest);
}

Identity::Identity() : key_(nullptr, [](EVP_PKEY* key) { OpensslScope::free(EVP_PKEY_free, key); }) {
  const OpensslScope scope;
  key_.reset(EVP_PKEY_Q_keygen(nullptr, nullptr, "X25519"));
  std::size_t length = public_key_.size();
  if (!key_ || EVP_PKEY_get_raw_public_key(key_.get(), public_key_.data(), &length) != 1) {
    throw_openssl_error("make an X25519 key");
  }
}

std::string Identity::shared_secret(const PublicKey& theirs) const {
  const OpensslScope scope;
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> other(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr, theirs.data(), theirs.size()), EVP_PKEY_free);
  const std::unique_ptr<EVP_PKEY_CTX, decltype(&EVP_PKEY_CTX_free)> exchange(
      EVP_PKEY_CTX_new_from_pkey(nullptr, key_.get(), nullptr), EVP_PKEY_CTX_free);
  if (!other || !exchange || EVP_PKEY_derive_init(exchange.get()) != 1) throw_openssl_error("start a key exchange");
  Digest secret{};
  std::size_t length = secret.size();
  if (EVP_PKEY_derive_set_peer(exchange.get(), other.get()) != 1 ||
      EVP_PKEY_derive(exchange.get(), secret.data(), &length) != 1) {
    ERR_clear_error();
    throw Malformed("its public key is not valid");
  }
  return {secret.begin(), secret.end()};
}

}  // namespace crossdock

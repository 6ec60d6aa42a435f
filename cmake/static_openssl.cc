// Compiled in only with a static OpenSSL. That copy must not read a configuration file: its path is one on the machine
// that built the copy, and the file may name modules to load.

#include <openssl/crypto.h>

namespace {

[[gnu::constructor]] void ignore_openssl_configuration() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr);
}

}  // namespace

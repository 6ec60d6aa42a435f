#include "engine/wire/openssl.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>

#include "crossdock/error.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

// Each scope holds this for reading. It prefers writers, or threads that encrypt without pause could hold a fork up.
pthread_rwlock_t openssl_users = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
bool openssl_has_ended = false;

void exclude_openssl_users() { pthread_rwlock_wrlock(&openssl_users); }
void admit_openssl_users() { pthread_rwlock_unlock(&openssl_users); }
// The child can't unlock it, because the lock knows its writer by the id of the parent's thread.
void reset_openssl_users() { openssl_users = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP; }

// The flag keeps OpenSSL from freeing its state at exit, but only if nothing else in the process has started it.
void start_openssl() {
  if (OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr) != 1) throw_openssl_error("start OpenSSL");
  pthread_atfork(exclude_openssl_users, admit_openssl_users, reset_openssl_users);
#if OPENSSL_VERSION_MAJOR < 4  // Later versions free nothing at exit.
  OPENSSL_atexit([] {
    exclude_openssl_users();
    openssl_has_ended = true;
    admit_openssl_users();
  });
#endif
}

}  // namespace

OpensslScope::OpensslScope() {
  [[maybe_unused]] static const bool started = (start_openssl(), true);
  if (enter()) return;
  leave();
  throw Error(Fault::cancelled, "the process is exiting");
}

OpensslScope::~OpensslScope() { leave(); }

bool OpensslScope::enter() noexcept {
  pthread_rwlock_rdlock(&openssl_users);
  return !openssl_has_ended;
}

void OpensslScope::leave() noexcept { pthread_rwlock_unlock(&openssl_users); }

void throw_openssl_error(std::string_view doing) {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  throw Error(Fault::failed, fmt::format("cannot {}: {}", doing, reason ? reason : "OpenSSL gives no reason"));
}

}  // namespace crossdock

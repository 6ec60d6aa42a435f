// A registration may be dropped under a peer's lock, so the cache must not free memory there.

#include "engine/memory/registration_cache.h"

#include <gtest/gtest.h>

#include <array>
#include <future>

#include "engine/os/system.h"

namespace crossdock {
namespace {

TEST(RegistrationCache, AnAllocationThatABareTensorOutlivesIsFreedOnTheBlockingPool) {
  std::array<char, 64> bytes{};
  const os::Fd file;
  std::promise<bool> freed_on_pool;
  os::Executor pool("test-pool", 1);
  RegistrationCache cache(0, pool, [](BufferId) {});
  const auto on_free = [&](void*) { freed_on_pool.set_value(pool.owns_this_thread()); };

  std::optional region(cache.adopt({.base = os::address_of(bytes.data()),
                                    .size = bytes.size(),
                                    .storage = std::shared_ptr<void>(bytes.data(), on_free),
                                    .file = &file}));
  std::optional tensor(cache.acquire({.data = &bytes[8], .nbytes = 8}));
  ASSERT_EQ(tensor->buffer(), region->buffer());
  EXPECT_TRUE(tensor->shares_storage_with(region->buffer()->storage));
  EXPECT_FALSE(tensor->shares_storage_with(std::make_shared<int>()));
  region.reset();
  tensor.reset();
  EXPECT_TRUE(freed_on_pool.get_future().get());
}

}  // namespace
}  // namespace crossdock

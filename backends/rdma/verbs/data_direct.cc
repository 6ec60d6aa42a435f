#include "backends/rdma/verbs/data_direct.h"

#include <dlfcn.h>

#include <array>
#include <climits>

namespace crossdock::verbs {
namespace {

constexpr int kAccessDataDirect = 1;  // MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT

// If the machine has a device of this kind, libibverbs has loaded its provider.
template <class Function>
Function* mlx5_function(const char* name) {
  void* found = dlsym(RTLD_DEFAULT, name);
  void* provider = found ? nullptr : dlopen("libmlx5.so.1", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(provider ? dlsym(provider, name) : found);
}

auto* direct_registration() {
  return mlx5_function<ibv_mr*(ibv_pd*, std::uint64_t, std::size_t, std::uint64_t, int, int, int)>(
      "mlx5dv_reg_dmabuf_mr");
}

}  // namespace

std::string find_data_direct(ibv_context* context) {
  auto* get_path = mlx5_function<int(ibv_context*, char*, std::size_t)>("mlx5dv_get_data_direct_sysfs_path");
  std::array<char, PATH_MAX> path{};
  return get_path && direct_registration() && get_path(context, path.data(), path.size() - 1) == 0 ? path.data() : "";
}

ibv_mr* register_data_direct(ibv_pd* domain, std::uint64_t offset, std::size_t length, std::uint64_t address,
                             int dma_buf, int access) {
  return direct_registration()(domain, offset, length, address, dma_buf, access, kAccessDataDirect);
}

}  // namespace crossdock::verbs

// Makes a CPU build of PyTorch accept CUDA as its accelerator. Autograd asks for that, and Python cannot register it.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace at {
using Guard = c10::impl::FakeGuardImpl<kCUDA>;  // PyTorch's own test double for devices and streams
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

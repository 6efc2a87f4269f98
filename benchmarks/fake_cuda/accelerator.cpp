// Makes PyTorch believe that it has one CUDA device. Autograd asks for that, and Python cannot register it.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace at {
struct FakeHooks final : CUDAHooksInterface {
  explicit FakeHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  long versionCuDNN() const override { return 0; }  // choosing an attention kernel asks for these
  long versionRuntimeCuDNN() const override { return 0; }
};
// The priority keeps out the real hooks, which a CUDA build registers under the same name when it is imported.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, FakeHooks);
}  // namespace at

// Call this after importing PyTorch, since the last guard to be registered counts.
extern "C" void use_fake_guard() {
  using Guard = c10::impl::FakeGuardImpl<at::kCUDA>;  // PyTorch's own test double for devices and streams
  c10::impl::registerDeviceGuard(at::kCUDA, new Guard());
}

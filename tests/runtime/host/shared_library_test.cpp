#include "runtime/host/shared_library.h"

#include <gmock/gmock.h>

#include "runtime/base/error.h"
#include "runtime/kernels/gpu_libraries.h"
#include "tests/support/files.h"

#ifdef SPILLWAY_HAS_CUDA
// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
extern "C" size_t cublasLtGetVersion();
extern "C" size_t cudnnGetVersion();
extern "C" int ncclGetVersion(int* version);
// NOLINTEND(readability-identifier-naming)
#endif

namespace spillway {
namespace {

using Paths = std::vector<std::filesystem::path>;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(SharedLibrary, TakesTheFirstThatLoadsAndRefusesWithTheRemedy) {
  const SharedLibrary library(Paths{"/nonexistent/libm.so.6", "libabsent.so", "libm.so.6"}, "install it");
  EXPECT_EQ(library.find<double(double)>("cbrt")(8), 2);
  EXPECT_THAT([&] { library.find<int>("absent"); }, ThrowsMessage<Refusal>(HasSubstr("install it")));
  EXPECT_THAT([] { SharedLibrary(Paths{"libabsent.so"}, "install it"); },
              ThrowsMessage<Refusal>(AllOf(HasSubstr("libabsent.so"), HasSubstr("install it"))));
}

TEST(GpuLibraries, ALoadedCopyComesBeforeThePreferredFoldersAndThoseBeforeTheSystems) {
  prefer_gpu_libraries_in({"/wheels"});
  EXPECT_EQ(gpu_library_candidates("libabsent.so"), (Paths{"/wheels/libabsent.so", "libabsent.so"}));
  EXPECT_EQ(gpu_library_candidates("libm.so.6"), Paths{"libm.so.6"});
  prefer_gpu_libraries_in({});
}

TEST(GpuLibraries, AreLoadedByTheirFirstCallAndCudnnBringsNvrtc) {
#ifdef SPILLWAY_HAS_CUDA
  int nccl = 0;
  EXPECT_EQ(ncclGetVersion(&nccl), 0);
  EXPECT_EQ(nccl / 10000, 2);
  EXPECT_GE(cublasLtGetVersion(), 120000);
  EXPECT_EQ(cudnnGetVersion() / 10000, 9);
  EXPECT_THAT(test::read_file("/proc/self/maps"), AllOf(HasSubstr("libnvrtc.so"), HasSubstr("libnvrtc-builtins.so")));
#else
  GTEST_SKIP() << "this build has no CUDA backend";
#endif
}

}  // namespace
}  // namespace spillway

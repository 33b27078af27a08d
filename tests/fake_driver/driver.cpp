// A driver that can count four GPUs once it has started, and do nothing else.

namespace {

constexpr int kNotInitialized = 3;
bool started = false;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the driver's names.
extern "C" int cuInit(unsigned /*flags*/) {
  started = true;
  return 0;
}

extern "C" int cuDeviceGetCount(int* count) {
  *count = 4;
  return started ? 0 : kNotInitialized;
}
// NOLINTEND(readability-identifier-naming)

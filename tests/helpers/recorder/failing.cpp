// A libopapi.so that computes nothing, and fails one chosen aclnn call: in its argument check, or at its launch.
// The build appends one OPERATOR(name) line for each aclnn operator that the wheel names.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

using Object = std::vector<int64_t>;  // A tensor's shape. Other objects are empty.
constexpr int kFloat32 = 0;  // This is the aclDataType.
static std::atomic<long> checks, launches, failing_check, failing_launch;

extern "C" {
void failAt(long check, long launch) { failing_check = check, failing_launch = launch; }
long launchCount() { return launches; }

Object* aclCreateTensor(const int64_t* shape, uint64_t rank, int dtype, const int64_t* /*strides*/, int64_t offset,
                        int /*format*/, const int64_t* /*storage_shape*/, uint64_t /*storage_rank*/, float* data) {
  // A float32 scalar reads as zero, so that a first-call check finds no difference and the fused route stays on.
  if (dtype == kFloat32 && rank == 0 && data) data[offset] = 0;
  return new Object(shape, shape + rank);
}
int aclDestroyTensor(Object* tensor) { return delete tensor, 0; }

int aclGetViewShape(Object* tensor, int64_t** shape, uint64_t* rank) {
  *rank = tensor->size();
  std::copy(tensor->begin(), tensor->end(), *shape = new int64_t[*rank + 1]);
  return 0;
}

int aclopCompileAndExecute() { return 0; }
int aclopCompileAndExecuteV2() { return 0; }
}

#define PLAIN(kind) \
  extern "C" Object* aclCreate##kind() { return new Object; } \
  extern "C" int aclDestroy##kind(Object* object) { return delete object, 0; }
PLAIN(TensorList) PLAIN(Scalar) PLAIN(ScalarList) PLAIN(IntArray) PLAIN(FloatArray) PLAIN(BoolArray)

#define OPERATOR(name) \
  extern "C" int name##GetWorkspaceSize() { return ++checks == failing_check ? 161002 : 0; } \
  extern "C" int name() { return ++launches == failing_launch ? 561000 : 0; }

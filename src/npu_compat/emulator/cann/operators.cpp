// Operators that torch_npu asks of CANN directly, past PyTorch's dispatcher and so past the host kernels.
#include <algorithm>
#include <cstring>
#include <vector>

#include "common.h"

namespace {
constexpr int kBadOperand = 161002, kGraphEngineError = 500002;

using Integers = std::vector<int64_t>;
struct Tensor {
  char* data;
  int64_t length, width, step;
  bool flat;
  Integers shape, strides;
  int type;
};
struct Pad {
  Tensor in, out;
};

// guest/direct_calls.py runs an ATen operator on tensors given as "address dtype shape... strides...".
int (*host_operator)(const char* name, const char* in, const char* out, int64_t argument);
struct HostCall {
  std::string name, in, out;
  int64_t argument;
};

std::string describe(const Tensor& tensor) {
  std::string text = std::to_string(reinterpret_cast<uintptr_t>(tensor.data)) + " " + std::to_string(tensor.type);
  for (const Integers* part : {&tensor.shape, &tensor.strides})
    for (int64_t value : *part) text += " " + std::to_string(value);
  return text;
}

// By aclDataType.
int64_t element_bytes(int type) {
  switch (type) {
    case 2: case 4: case 12: case 34: case 35: case 36: case 37: return 1;
    case 1: case 6: case 7: case 27: return 2;
    case 9: case 10: case 11: case 16: return 8;
    case 17: return 16;
    default: return 4;
  }
}

template <class T>
int destroy(T* object) {
  delete object;
  return 0;
}

int prepare(const char* name, Tensor* in, Tensor* out, int64_t argument, uint64_t* workspace, HostCall** call) {
  *workspace = 0;
  *call = new HostCall{name, describe(*in), describe(*out), argument};
  return 0;
}

int run_on_host(HostCall* call) {
  bool done = host_operator && host_operator(call->name.c_str(), call->in.c_str(), call->out.c_str(), call->argument);
  int status = done ? 0 : emulator::fail(kBadOperand, "the emulated " + call->name + " failed");
  destroy(call);
  return status;
}
}  // namespace

extern "C" {
int aclopCompileAndExecute(const char* name) {
  return emulator::fail(kGraphEngineError, std::string("the operator ") + name + " is not emulated");
}
int aclopCompileAndExecuteV2(const char* name) { return aclopCompileAndExecute(name); }

Tensor* aclCreateTensor(const int64_t* shape, uint64_t rank, int type, const int64_t* strides, int64_t offset, int,
                        const int64_t*, uint64_t, char* data) {
  int64_t width = element_bytes(type);
  bool flat = rank > 0 && std::all_of(shape, shape + rank - 1, [](int64_t size) { return size == 1; });
  return new Tensor{data + offset * width, flat ? shape[rank - 1] : 0, width, flat ? strides[rank - 1] : 0, flat,
                    Integers(shape, shape + rank), Integers(strides, strides + rank), type};
}
Integers* aclCreateIntArray(const int64_t* values, uint64_t count) { return new Integers(values, values + count); }
// All that matters of a scalar here is whether it is zero.
bool* aclCreateScalar(const char* value, int type) {
  static const char zeros[16] = {};
  return new bool(memcmp(value, zeros, element_bytes(type)) == 0);
}
int aclDestroyTensor(Tensor* tensor) { return destroy(tensor); }
int aclDestroyIntArray(Integers* values) { return destroy(values); }
int aclDestroyScalar(bool* scalar) { return destroy(scalar); }

// scaled_dot_product_attention builds its mask with these two on release lines 7.2.0 and 7.3.0.
void emulatorOnDirectCall(decltype(host_operator) function) { host_operator = function; }
int aclnnTriuGetWorkspaceSize(Tensor* in, int64_t diagonal, Tensor* out, uint64_t* workspace, HostCall** call) {
  return prepare("triu", in, out, diagonal, workspace, call);
}
int aclnnLogicalNotGetWorkspaceSize(Tensor* in, Tensor* out, uint64_t* workspace, HostCall** call) {
  return prepare("logical_not", in, out, 0, workspace, call);
}
int aclnnTriu(void*, uint64_t, HostCall* call, void*) { return run_on_host(call); }
int aclnnLogicalNot(void*, uint64_t, HostCall* call, void*) { return run_on_host(call); }

// ProcessGroupHCCL pads a flat all_gather input with zeros up to an aligned length.
int aclnnConstantPadNdGetWorkspaceSize(Tensor* in, Integers* pad, bool* with_zeros, Tensor* out, uint64_t* workspace,
                                       Pad** plan) {
  if (!in->flat || !out->flat || !*with_zeros || pad->size() != 2 || pad->front() != 0 || pad->back() < 0)
    return emulator::fail(kBadOperand, "aclnnConstantPadNd is emulated only for zeros after a flat tensor");
  *workspace = 0;
  *plan = new Pad{*in, *out};
  return 0;
}
int aclnnConstantPadNd(void*, uint64_t, Pad* plan, void*) {
  const Tensor &in = plan->in, &out = plan->out;
  memset(out.data, 0, out.length * out.width);
  if (in.step == 1) memcpy(out.data, in.data, in.length * in.width);
  else for (int64_t i = 0; i < in.length; ++i) memcpy(out.data + i * in.width, in.data + i * in.step * in.width, in.width);
  return destroy(plan);
}
}

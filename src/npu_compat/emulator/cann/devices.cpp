// Cards, contexts, streams and events. Work is synchronous, so streams and events only keep time.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <vector>

#include "common.h"
#include "graphs.h"

using emulator::fail;
using emulator::variable;

namespace {
constexpr int kInvalidDevice = 107001, kNoContext = 107002;
constexpr int kCores = 20;
constexpr size_t kVersionBytes = 128;

thread_local int device_of_thread = -1;
thread_local char last_error[1024];
std::atomic<uint64_t> started_devices{0};

// The count is read when the library loads, since mock.patch.dict empties the environment for a moment.
const int cards_at_load = atoi(variable("NPU_COMPAT_EMULATED", "0"));
int cards() { return cards_at_load; }

// The list ends at the first entry that names no card, and is void unless it ascends.
std::vector<int> visible_devices() {
  std::vector<int> ids;
  char* rest = getenv("ASCEND_RT_VISIBLE_DEVICES");
  if (!rest) {
    for (int id = 0; id < cards(); ++id) ids.push_back(id);
    return ids;
  }
  for (; *rest >= '0' && *rest <= '9'; rest += *rest == ',') {
    long id = strtol(rest, &rest, 10);
    if (!ids.empty() && id <= ids.back()) return {};
    if (id >= cards()) break;
    ids.push_back(id);
  }
  return ids;
}

// Like CANN, keeps the list that it found when the first device started.
int physical_id(int device) {
  static std::atomic<uint64_t> mask{0};
  if (!started_devices) {
    uint64_t visible = 0;
    for (int id : visible_devices()) visible |= uint64_t{1} << id;
    mask = visible;
  }
  for (int id = 0; id < 64; ++id)
    if (mask >> id & 1 && device-- == 0) return id;
  return -1;
}

int device_count() {
  int count = 0;
  while (physical_id(count) >= 0) ++count;
  return count;
}

double now_ms() {
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int new_handle(double** out) {
  *out = new double(0);
  return 0;
}

template <class T>
int answer(T* out, T value) {
  *out = value;
  return 0;
}
}  // namespace

int emulator::fail(int code, const std::string& reason) {
  snprintf(last_error, sizeof last_error, "Emulated CANN: %s\n", reason.c_str());
  return code;
}
int emulator::current_device() { return device_of_thread; }
int emulator::physical_device() { return physical_id(device_of_thread); }

extern "C" {
const char* aclGetRecentErrMsg() {
  thread_local char handed_out[sizeof last_error];
  strcpy(handed_out, last_error);
  last_error[0] = 0;
  return handed_out;
}

const char* aclrtGetSocName() { return variable("NPU_COMPAT_EMULATED_SOC", "Ascend910B3"); }
int aclsysGetCANNVersion(int, char* out) {
  snprintf(out, kVersionBytes, "%s", variable("NPU_COMPAT_EMULATED_CANN", "8.3.RC1"));
  return 0;
}
int aclsysGetVersionStr(char*, char* out) { return aclsysGetCANNVersion(0, out); }

int drvGetDevNum(int* out) { return answer(out, cards()); }
int aclrtGetDeviceCount(int* out) { return answer(out, device_count()); }
int aclrtSetDevice(int id) {
  if (physical_id(id) < 0)
    return fail(kInvalidDevice, "Invalid device ID " + std::to_string(id) + ": " + std::to_string(device_count()) +
                                    " of " + std::to_string(cards()) +
                                    " emulated cards are visible. `npu-compat run --emulate=N` gives N cards.");
  device_of_thread = id;
  started_devices |= uint64_t{1} << id;
  return 0;
}
int aclrtGetDevice(int* out) { return device_of_thread < 0 ? kNoContext : answer(out, device_of_thread); }
int aclrtGetPrimaryCtxState(int id, uint32_t*, int* active) { return answer<int>(active, started_devices >> id & 1); }
int aclrtGetCurrentContext(intptr_t* out) {
  *out = device_of_thread + 1;
  return device_of_thread < 0 ? kNoContext : 0;
}
int aclrtSetCurrentContext(intptr_t context) { return answer<int>(&device_of_thread, context - 1); }
int aclrtDeviceCanAccessPeer(int* out, int, int) { return answer(out, 1); }
int aclrtDeviceGetUuid(int id, char* out) {
  memset(out, physical_id(id) + 1, 16);
  return 0;
}
int aclGetDeviceCapability(uint32_t, int, int64_t* out) { return answer<int64_t>(out, kCores); }
int aclrtGetDeviceInfo(uint32_t, int, int64_t* out) { return answer<int64_t>(out, kCores); }
int aclrtGetDeviceResLimit(int, int, int* out) { return answer(out, kCores); }
int aclrtGetDeviceUtilizationRate(int, int32_t* rates) {
  std::fill_n(rates, 4, 0);
  return 0;
}

int aclrtCreateStream(double** out) { return new_handle(out); }
int aclrtCreateStreamWithConfig(double** out, uint32_t, uint32_t) { return new_handle(out); }
int aclrtStreamQuery(void* stream, int* status) {
  *status = 0;
  return emulator::refuse_captured_stream(stream);
}
int aclrtCreateEventWithFlag(double** out, uint32_t) { return new_handle(out); }
int aclrtCreateEventExWithFlag(double** out, uint32_t) { return new_handle(out); }
int aclrtDestroyEvent(double* event) {
  emulator::forget_event(event);
  delete event;
  return 0;
}
int aclrtRecordEvent(double* event, void* stream) {
  emulator::note_record(event, stream);
  return answer(event, now_ms());
}
int aclrtEventElapsedTime(float* ms, double* start, double* end) { return answer<float>(ms, *end - *start); }
int aclrtQueryEventStatus(void* event, int* status) {
  *status = 1;
  return emulator::refuse_captured_event(event);
}
int aclrtQueryEventWaitStatus(void*, int* status) { return answer(status, 0); }

int aclrtGetSysParamOpt(int, int64_t* out) { return answer<int64_t>(out, 0); }
size_t aclGetCompileoptSize(int) { return sizeof "disable"; }
int aclGetCompileopt(int, char* out, size_t bytes) {
  snprintf(out, bytes, "disable");
  return 0;
}
}

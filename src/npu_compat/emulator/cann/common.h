// What the parts of the emulated CANN share.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

namespace emulator {

inline const char* variable(const char* name, const char* fallback) {
  const char* value = getenv(name);
  return value && *value ? value : fallback;
}

// A path in the folder that the processes of one session share.
inline std::string session_path(const std::string& name) {
  return std::string(variable("NPU_COMPAT_EMULATED_FOLDER", "/nonexistent")) + "/" + name;
}

// Returns `code`, and leaves `reason` where torch_npu looks for the text of its Python error.
int fail(int code, const std::string& reason);

// The calling thread's device, or -1.
int current_device();

// Its number among all the cards, whatever the visible list says.
int physical_device();

}  // namespace emulator

// Adds one to a counter that all processes of the session share.
extern "C" void emulatorCount(const char* label);

// Counters in shared files, so that they outlast a process however it ends.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <map>

#include "common.h"

namespace {
using Counter = std::atomic<uint64_t>;

Counter* open_counter(const std::string& label) {
  int file = open(emulator::session_path("tally/" + label).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) return nullptr;  // The session is over, and nobody would read the count.
  void* memory = MAP_FAILED;
  if (posix_fallocate(file, 0, sizeof(Counter)) == 0)
    memory = mmap(nullptr, sizeof(Counter), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return memory == MAP_FAILED ? nullptr : static_cast<Counter*>(memory);
}

// Per thread, since a lock could be inherited in its locked state by a fork.
struct Counters : std::map<std::string, Counter*> {
  ~Counters() {
    for (auto& entry : *this)
      if (entry.second) munmap(entry.second, sizeof(Counter));
  }
};
}  // namespace

extern "C" void emulatorCount(const char* label) {
  thread_local Counters counters;
  Counter*& counter = counters[label];
  if (!counter) counter = open_counter(label);
  if (counter) ++*counter;
}

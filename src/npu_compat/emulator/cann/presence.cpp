// The ranks of a job. torch_npu makes communicators at their first use, and a rank may be dead by then.
#include "presence.h"

#include <unistd.h>

#include <mutex>

#include "common.h"

namespace {
std::mutex job_lock;
int job_file = -1;
uint32_t job_size = 0, job_rank = 0;
}  // namespace

extern "C" void emulatorJoinJob(const char* token, uint32_t size, uint32_t rank) {
  std::lock_guard<std::mutex> held(job_lock);
  if (job_file >= 0) close(job_file);
  job_file = open(emulator::session_path(std::string("job-") + token).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  job_rank = rank;
  job_size = emulator::hold_place(job_file, rank) && pwrite(job_file, "+", 1, rank) == 1 ? size : 0;
}

int emulator::missed_rank(uint32_t communicator_size) {
  std::lock_guard<std::mutex> held(job_lock);
  int ended = -1;
  uint32_t left = job_size;
  for (uint32_t rank = 0; rank < job_size; ++rank) {
    char joined = 0;
    if (rank != job_rank && pread(job_file, &joined, 1, rank) == 1 && joined && !held_by_another(job_file, rank)) {
      ended = rank;
      --left;
    }
  }
  return left < communicator_size ? ended : -1;
}

// Who is alive. A process shows it by locking a byte of a shared file: the kernel drops such a lock however
// the process ends, and a fork does not inherit it.
#pragma once

#include <fcntl.h>

#include <cstdint>

namespace emulator {

inline struct flock byte_lock(uint32_t place) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_start = place;
  lock.l_len = 1;
  return lock;
}

inline bool hold_place(int file, uint32_t place) {
  struct flock lock = byte_lock(place);
  return fcntl(file, F_SETLK, &lock) == 0;
}

inline bool held_by_another(int file, uint32_t place) {
  struct flock lock = byte_lock(place);
  return fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

// A rank of this process's job that has ended, if too few are left to fill a communicator. Otherwise -1.
int missed_rank(uint32_t communicator_size);

}  // namespace emulator
